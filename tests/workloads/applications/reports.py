"""A Django project in one file, for gunicorn. `GET /MS` runs a query of that length."""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.urls import path

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "shop", "HOST": "127.0.0.1"}
settings.configure(
    ROOT_URLCONF=__name__,
    SECRET_KEY="none",
    DATABASES={"default": {**DATABASE, "PORT": os.environ["DATABASE_PORT"], "CONN_MAX_AGE": 600}},
)


def sales_report(request: HttpRequest, ms: int) -> HttpResponse:
    with connection.cursor() as cursor:
        cursor.execute("select pg_sleep(%s)", [ms / 1000])
    return HttpResponse()


urlpatterns = [path("<int:ms>", sales_report)]
application = get_wsgi_application()
