# Any Debian bookworm will do as the base, such as one made with debootstrap where no registry can be reached.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
# openssl makes the certificate of /metrics, and libseccomp confines the tools of an inspection.
# perf is linked to Perl, whose modules only a script of `perf script --script` would load.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 linux-perf jattach libseccomp2 openssl \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb /usr/share/doc /usr/share/man \
      /usr/share/perl/* /usr/lib/*/perl/*

FROM runtime AS dependencies
# A CA bundle, where PyPI is reached through a proxy.
ARG PIP_CERT
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv ca-certificates
COPY requirements.lock /src/
RUN python3 -m venv /opt/build \
 && python3 -m venv --without-pip /opt/podthaw \
 && /opt/build/bin/pip install --no-cache-dir hatchling "pip>=23" \
 && /opt/build/bin/pip --python /opt/podthaw/bin/python install --no-cache-dir --require-hashes -r /src/requirements.lock
# Of the Kubernetes client, podthaw and kopf use the credentials and the connection, and none of its 100 MB of generated calls.
RUN rm -r /opt/podthaw/lib/python3*/site-packages/kubernetes/aio /opt/podthaw/lib/python3*/site-packages/kubernetes/client/api

FROM dependencies AS application
COPY . /src/
RUN /opt/build/bin/pip wheel --no-build-isolation --no-deps --wheel-dir /wheel /src \
 && /opt/build/bin/pip --python /opt/podthaw/bin/python install --no-deps --no-warn-script-location --root /application /wheel/*.whl

FROM runtime
COPY --from=dependencies /opt/podthaw /opt/podthaw
COPY --from=application /application/opt/podthaw /opt/podthaw
ENV PATH=/opt/podthaw/bin:/usr/sbin:/usr/bin:/sbin:/bin
# glibc would otherwise give each thread a heap of its own, keep the 256 KiB buffers of closed connections, and cache
# small freed blocks for each thread, which fragments the heap under pod churn.
ENV GLIBC_TUNABLES=glibc.malloc.arena_max=2:glibc.malloc.mmap_threshold=131072:glibc.malloc.tcache_count=0
# The sidecar's pod overrides this; the operator is never root.
USER 65532:65532
CMD ["podthaw-operator"]
