"""Signing in and out."""

from django.contrib import auth
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from cluster import access
from cluster.errors import TooManyAttempts
from frontend.guards import local_address


@never_cache
@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def log_in(request: HttpRequest) -> HttpResponse:
    destination = local_address(request, request.GET.get("next"))
    if access.role_of(request.user):
        return redirect(destination)
    if request.method != "POST":
        return _form(request)
    username, password = request.POST.get("username", ""), request.POST.get("password", "")
    try:
        user = access.check_login(username, password, request.META.get("REMOTE_ADDR", ""))
    except TooManyAttempts as error:
        response = _form(request, str(error), error.status)
        response["Retry-After"] = error.retry_s
        return response
    if user is None or access.role_of(user) is None:
        return _form(request, "That username and password do not match.")
    auth.login(request, user)
    return redirect(destination)


@never_cache
@require_GET
def sign_in(request: HttpRequest, key: str) -> HttpResponse:
    if user := access.redeem_sign_in(key):
        auth.login(request, user)
    elif access.role_of(request.user) is None:
        return _form(request, "That sign-in link has been used, or has expired.", 403)
    return redirect("fleet")


@require_POST
def log_out(request: HttpRequest) -> HttpResponse:
    auth.logout(request)
    return redirect("login")


def _form(request: HttpRequest, error: str = "", status: int = 200) -> HttpResponse:
    return render(request, "login.html", {"error": error}, status=status)
