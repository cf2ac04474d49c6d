from itertools import chain

import pytest
from django.apps import apps
from django.core import serializers
from django.db import transaction
from django.test import Client

from benchmarks.sample_jobs import SampleJob
from cluster.access import create_user
from cluster.models import Job


@pytest.fixture
def signed_in(db):
    """`signed_in(role)` is a client with a new user of that role."""

    def client(role, **options):
        made = Client(**options)
        made.force_login(create_user(f"a-{role}", role, "test"))
        return made

    return client


@pytest.fixture
def operator(signed_in):
    return signed_in("operator")


@pytest.fixture(scope="module")
def sample_rows(django_db_setup, django_db_blocker):
    """Detection and planning run once, and each test starts from a copy of what they stored."""
    labels = ("cluster", "detection", "scheduling")
    models = [model for label in labels for model in apps.get_app_config(label).get_models()]
    with django_db_blocker.unblock(), transaction.atomic():
        SampleJob("llama", steps=20).load()
        rows = serializers.serialize("json", chain(*(model.objects.all() for model in models)))
        transaction.set_rollback(True)
    return rows


@pytest.fixture
def job(sample_rows, db):
    """A job with an open incident and a pending proposal."""
    for row in serializers.deserialize("json", sample_rows):
        row.save()
    return Job.objects.get()
