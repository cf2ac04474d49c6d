"""Django settings, all from the environment."""

import os
import secrets
from pathlib import Path

import dj_database_url

DATA_DIR = Path(os.environ.get("RESIHP_DATA_DIR") or Path.home() / ".local/share/resihp")
SECRET_KEY = secrets.token_urlsafe(50)
PUBLIC_URL = os.environ.get("RESIHP_PUBLIC_URL", "http://127.0.0.1:8000")
ALLOWED_HOSTS = ["*"]
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django.contrib.humanize",
    "django_htmx",
    "rest_framework",
    "drf_spectacular",
    "cluster",
    "detection",
    "scheduling",
    "alerts",
    "frontend",
]
DATABASES = {"default": dj_database_url.config(default=f"sqlite:///{DATA_DIR}/resihp.sqlite3")}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
TIME_ZONE = "UTC"
STATIC_URL = "/static/"
