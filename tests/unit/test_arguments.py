import pytest
from hypothesis import given
from hypothesis import strategies as st

from podthaw_sidecar.inspect.arguments import mask_arguments


def shown(*words):
    return " ".join(mask_arguments("\0".join(words).encode() + b"\0"))


@pytest.mark.parametrize(
    "line",
    [
        "/usr/bin/python3 -m celery worker --queue=invoices --concurrency 4",
        "python3.12 /app/worker2.py --shard=3 -v",
        "java -Xmx512m -XX:+UseG1GC -Dspring.profiles.active=prod -jar /app/billing-1.2.jar",
        "java -cp /app/lib com.example.BillingServer",
        "gunicorn --bind 0.0.0.0:8080 shop.wsgi:app",
        "node --perf-basic-prof dist/server.js",
        "app -port=8080 --upstream=http://db.shop.svc:5432",
    ],
)
def test_what_tells_workers_apart_stays(line):
    assert shown(*line.split()) == line


@pytest.mark.parametrize(
    "form",
    [
        "--password={}", "--password {}", "--db-pass {}", "-p {}", "-p{}", "-a {}", "-u root:{}", "-Djavax.net.ssl.keyStorePassword={}",
        "--api-key={}", "--client_secret {}", "-token {}", "TOKEN={}", "--url=postgres://shop:{}@db/shop", "https://hooks.example/T0/{}",
        "http://api/?k={}", "-c {}", "--env=PASSWORD={}", "auth {}", "--set db.password={}", "root:{}", "-password={}", "-H {}",
    ],
)  # fmt: skip
@pytest.mark.parametrize("secret", ["marmalade", "hunter2", "-quince", "s3/cr@t=="])
def test_a_secret_is_masked_wherever_it_is_usually_put(form, secret):
    line = shown("app", *(word.format(secret) for word in form.split()))
    assert "***" in line and secret.strip("-=")[-5:] not in line and secret[:4] not in line, line


@given(st.binary(min_size=18, max_size=32), st.sampled_from(["{}", "--x={}", "-{}", "X={}"]))
def test_a_random_token_is_masked_under_any_name(noise, form):
    token = "9x" + noise.hex() + "f3"
    assert token not in shown("app", form.format(token))


def test_a_title_is_split_and_a_long_line_is_cut():
    assert shown("celery: worker --password=swordfish") == "celery: worker --password=***"
    assert len(mask_arguments(b"a\0" * 5000)) == 25 and mask_arguments(b"") == []
