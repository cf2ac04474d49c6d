"""People who sign in to the dashboard."""

import re

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction

from cluster import audit
from cluster.errors import Conflict, Invalid, Missing
from cluster.models import Account, Role

USER_ROLES = (Role.VIEWER.value, Role.OPERATOR.value)
USERNAME = re.compile(r"\w[\w.@+-]{0,149}")


def create_user(username: str, role: str, actor: str, password: str | None = None) -> User:
    """Without a password, the user signs in by link."""
    if not USERNAME.fullmatch(username):
        raise Invalid("A username is a letter or digit, then up to 149 more or any of @ . + - _")
    _check_role(role)
    user = User(username=username)
    user.password = _hash(password, user) if password else make_password(None)
    try:
        with transaction.atomic():
            user.save()
            Account.objects.create(user=user, role=role)
            _audit(actor, "user.created", user, role)
    except IntegrityError:
        raise Conflict(f"There is already a user {username}.") from None
    return user


def find_user(username: str) -> User:
    user = User.objects.filter(username=username).first() if USERNAME.fullmatch(username) else None
    if user is None:
        raise Missing(f"There is no user {username!r}.")
    return user


@transaction.atomic
def set_role(username: str, role: str, actor: str) -> User:
    _check_role(role)
    user = find_user(username)
    if role != Role.OPERATOR:
        _keep_an_operator(user)
    Account.objects.update_or_create(user=user, defaults={"role": role})
    _audit(actor, "user.role_set", user, role)
    return user


def set_password(username: str, password: str, actor: str) -> User:
    """This also ends the user's sessions."""
    user = find_user(username)
    user.password = _hash(password, user)
    with transaction.atomic():
        user.save(update_fields=["password"])
        _audit(actor, "user.password_set", user)
    return user


@transaction.atomic
def remove_user(username: str, actor: str) -> None:
    user = find_user(username)
    _keep_an_operator(user)
    _audit(actor, "user.removed", user)
    user.delete()


def _check_role(role: str) -> None:
    if role not in USER_ROLES:
        raise Invalid(f"A user's role must be {' or '.join(USER_ROLES)}.")


def _hash(password: str, user: User) -> str:
    try:
        validate_password(password, user)
    except ValidationError as error:
        raise Invalid(" ".join(error.messages)) from None
    return make_password(password)


def _keep_an_operator(leaving: User) -> None:
    operators = Account.objects.select_for_update().filter(role=Role.OPERATOR)
    if [account.user_id for account in operators] == [leaving.pk]:
        raise Conflict(f"{leaving.username} is the only operator. Add another one first.")


def _audit(actor: str, action: str, user: User, role: str = "") -> None:
    detail = f"{user.username}, {role}" if role else user.username
    audit.record(actor, action, subject=f"user:{user.pk}", detail=detail)
