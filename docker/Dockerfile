# numd's images, built from the project's root. docs/operate/containers.md says how to run them.
#
#   docker build -f docker/Dockerfile --target cpu -t numd:cpu .
#   docker build -f docker/Dockerfile --target cuda -t numd:cuda .

# Debian or Ubuntu. Both targets are compiled on it and run on it.
ARG BASE=debian:bookworm-slim
# Any image with a toolkit in /usr/local/cuda. Nothing else of it is used.
ARG CUDA_BASE=nvidia/cuda:13.0.1-devel-ubuntu22.04

FROM ${BASE} AS tools
# A distribution keeps only the newest version of each package, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      build-essential cmake pkg-config libmicrohttpd-dev libcjson-dev libcurl4-openssl-dev \
      libopenblas-dev libxxhash-dev libarchive-dev zlib1g-dev libbsd-dev \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /source

FROM tools AS cpu-build
ARG JOBS
COPY . .
RUN cmake -S . -B build -DNUMD_TESTS=OFF -DNUMD_CUDA=OFF \
 && cmake --build build --parallel "${JOBS:-$(nproc)}" \
 && cmake --install build --component Runtime --strip --prefix /staged

FROM ${BASE} AS runtime
# curl is the health check's, and shares its library with numctl.
# hadolint ignore=DL3008
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      curl libarchive13 libcjson1 libgomp1 libmicrohttpd12 libopenblas0-pthread libxxhash0 zlib1g \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --no-log-init --uid 10001 --user-group --home-dir /var/lib/numd \
      --shell /usr/sbin/nologin numd \
 && install -d -o numd -g numd -m 0700 /var/lib/numd \
 && install -d -o numd -g numd -m 0755 /run/numd
COPY docker/healthcheck /usr/local/bin/numd-healthcheck
# On this address numd starts only with tokens (NUMD_CONFIG) or --insecure.
ENV NUMD_LISTEN=0.0.0.0:7878 NUMD_STATE_DIR=/var/lib/numd
USER 10001:10001
VOLUME /var/lib/numd
EXPOSE 7878
# The default, but without it Docker takes any signal for a stop, and then restarts nothing.
STOPSIGNAL SIGTERM
# Nothing answers until the snapshots are restored.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["numd-healthcheck"]

FROM runtime AS cpu
COPY --from=cpu-build /staged/ /usr/local/
ENTRYPOINT ["numd", "--backend", "cpu"]

# The CUDA stages come last, since some builders run every stage that precedes their target.
FROM ${CUDA_BASE} AS toolkit

FROM tools AS cuda-build
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
ARG JOBS
# Left empty, these are chosen by the toolkit's version.
ARG CUDA_ARCHITECTURES
ARG CUDA_FLAGS
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
COPY . .
# Of the toolkit's gigabytes, the image gets the libraries that the loader lists for numd.
RUN cmake -S . -B build -DNUMD_TESTS=OFF -DNUMD_CUDA=ON \
      -DCMAKE_CUDA_ARCHITECTURES="${CUDA_ARCHITECTURES}" -DCMAKE_CUDA_FLAGS="${CUDA_FLAGS}" \
 && cmake --build build --parallel "${JOBS:-$(nproc)}" \
 && cmake --install build --component Runtime --strip --prefix /staged \
 && ldd /staged/bin/numd | grep -o '/usr/local/cuda/[^ ]*' | xargs cp --dereference -t /staged/lib

FROM runtime AS cuda
COPY --from=cuda-build /staged/ /usr/local/
# The host supplies the driver, on some clusters under /usr/local/nvidia. A card that the image has
# no machine code for compiles the kernels at first start, and the volume keeps the result.
ENV LD_LIBRARY_PATH=/usr/local/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_CACHE_PATH=/var/lib/numd/cuda-cache
ENTRYPOINT ["numd", "--backend", "cuda"]
