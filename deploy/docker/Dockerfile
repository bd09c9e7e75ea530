# From the repository's root: docker build -f deploy/docker/Dockerfile -t temper:0.1.0 .
FROM python:3.12-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/temper \
    ./dev run cmake --install build --prefix /opt/temper

FROM debian:bookworm-slim
# NCCL loads libibverbs where the host has InfiniBand or RoCE. Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 temper \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/temper temper \
    && install -d -o 10001 -g 10001 /var/lib/temper /shared
COPY --from=build /opt/temper /opt/temper
ENV PATH=/opt/temper/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /var/lib/temper
# The API, the controller's metrics and a worker's metrics.
EXPOSE 7470 7471 7472
CMD ["temper", "--help"]
