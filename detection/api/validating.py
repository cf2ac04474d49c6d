from typing import Any

from rest_framework.serializers import BaseSerializer


def validated(serializer: type[BaseSerializer[Any]], data: Any) -> dict[str, Any]:
    """The checked body or query. What does not fit is answered with a 400."""
    checker = serializer(data=data)
    checker.is_valid(raise_exception=True)
    return dict(checker.validated_data)
