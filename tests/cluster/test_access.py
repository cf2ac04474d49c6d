from datetime import timedelta

import pytest
from django.db.models import F

from cluster import access
from cluster.access import logins
from cluster.errors import Conflict, Invalid, Missing, TooManyAttempts
from cluster.models import AuditEntry, LoginAttempt, SignInLink, Token

pytestmark = pytest.mark.django_db
PASSWORD = "a long and odd phrase"


@pytest.fixture
def user():
    return access.create_user("oncall", "operator", "test", PASSWORD)


def test_a_token_is_stored_as_a_digest_and_works_until_revoked():
    secret = access.create_token("nodes", "agent", "test")
    assert secret not in str([*Token.objects.values(), *AuditEntry.objects.values()])
    token = access.find_token(f"bearer {secret}")
    assert access.find_token(secret) is access.find_token(f"Bearer {token.digest}") is None
    access.revoke_token(token.pk, "test")
    assert access.find_token(f"Bearer {secret}") is None
    with pytest.raises(Conflict):
        access.revoke_token(token.pk, "test")


@pytest.mark.parametrize(
    ("name", "role", "job"),
    [
        ("", "agent", ""),
        ("a\x1b", "agent", ""),
        ("\udcff", "agent", ""),
        ("a", "root", ""),
        ("a", "viewer", "j"),
    ],
)
def test_a_senseless_token_is_refused(name, role, job):
    with pytest.raises(Invalid):
        access.create_token(name, role, "test", job)


@pytest.mark.parametrize(
    ("username", "role", "password"),
    [("token:x", "viewer", None), ("a", "agent", None), ("a", "viewer", "password")],
)
def test_a_senseless_user_is_refused(username, role, password):
    with pytest.raises(Invalid):
        access.create_user(username, role, "test", password)


def test_a_user_without_a_password_cannot_log_in_with_none():
    access.create_user("linked", "viewer", "test")
    assert access.check_login("linked", "", "here") is None


def test_the_only_operator_stays(user):
    with pytest.raises(Conflict):
        access.set_role("oncall", "viewer", "test")
    with pytest.raises(Conflict):
        access.remove_user("oncall", "test")
    access.create_user("second", "operator", "test")
    access.remove_user("oncall", "test")
    with pytest.raises(Missing):
        access.sign_in_link("oncall")


def test_a_link_signs_in_once_and_expires(user):
    first, second = (access.sign_in_link("oncall").split("/")[2] for _ in range(2))
    assert [access.redeem_sign_in(first) for _ in range(2)] == [user, None]
    SignInLink.objects.update(expires_at=F("expires_at") - logins.LINK_LIFETIME)
    assert access.redeem_sign_in(second) is None


def test_a_reusable_link_works_again(user):
    key = access.sign_in_link("oncall", reusable=True).split("/")[2]
    assert [access.redeem_sign_in(key) for _ in range(2)] == [user, user]


def test_guessing_is_throttled_without_locking_the_user_out(user):
    for _ in range(logins.MAX_FOR_USER_AT_ADDRESS):
        assert access.check_login("oncall", "guess", "stranger") is None
    with pytest.raises(TooManyAttempts) as caught:
        access.check_login("oncall", PASSWORD, "stranger")
    assert 0 < caught.value.retry_s <= logins.WINDOW.total_seconds()
    assert access.check_login("oncall", PASSWORD, "home") == user

    LoginAttempt.objects.update(at=F("at") - logins.WINDOW - timedelta(seconds=1))
    assert access.check_login("oncall", PASSWORD, "stranger") == user


@pytest.mark.parametrize(
    ("limit", "attempt"),
    [
        (logins.MAX_FOR_ADDRESS, lambda n: (f"user\x00{n}", "guess", "stranger")),
        (logins.MAX_FOR_USER, lambda n: ("oncall", "guess", f"address-{n}")),
    ],
)
def test_guessing_across_names_or_addresses_is_throttled(limit, attempt):
    for number in range(limit):
        access.check_login(*attempt(number))
    with pytest.raises(TooManyAttempts):
        access.check_login(*attempt(limit))
