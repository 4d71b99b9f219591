# Two targets, `cpu` (the default) and `cuda`. See docs/containers.md.

FROM mambaorg/micromamba:2.3.3 AS interpreter
USER root
WORKDIR /source
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN micromamba create --yes --quiet --prefix /opt/onnxkiln --override-channels -c conda-forge \
    python=3.11 pip
# The libraries come before the code, so that a change to the code installs none of them again.
COPY pyproject.toml constraints.txt ./
RUN /opt/onnxkiln/bin/python -c \
    'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    > requirements.txt

FROM interpreter AS cpu-libraries
# pip's torch for Linux is a CUDA build of several GB; conda-forge has one for the CPU alone.
RUN micromamba install --yes --quiet --prefix /opt/onnxkiln --override-channels -c conda-forge \
    python=3.11 "pytorch-cpu=$(sed -n 's/^torch==//p' constraints.txt)"
RUN /opt/onnxkiln/bin/pip install --quiet -c constraints.txt -r requirements.txt

# CUDA and cuDNN come as Python packages, in the versions that torch and onnxruntime-gpu ask for.
# The host supplies only the driver.
FROM interpreter AS cuda-libraries
COPY scripts/install-cuda scripts/
RUN /opt/onnxkiln/bin/pip install --quiet -c constraints.txt -r requirements.txt \
    && sh scripts/install-cuda /opt/onnxkiln/bin/python

FROM interpreter AS wheel
COPY . .
RUN /opt/onnxkiln/bin/pip wheel --quiet --no-deps --wheel-dir /wheel .

FROM debian:trixie-slim AS runtime
# tini passes signals on, and reaps the processes that a killed job leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/*
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home onnxkiln \
    && install -d -o onnxkiln -g onnxkiln /data /models /lock
ENV PATH=/opt/onnxkiln/bin:$PATH \
    ONNXKILN_HOME=/data \
    HF_HOME=/models \
    ONNXKILN_BENCHMARK_LOCK=/lock/benchmark.lock
COPY --chmod=755 docker/healthcheck.py /usr/local/bin/healthcheck.py
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=15s --start-period=120s \
    CMD ["python", "-I", "/usr/local/bin/healthcheck.py"]
ENTRYPOINT ["tini", "--", "onnxkiln"]
CMD ["serve", "--host=0.0.0.0"]

FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-libraries /opt/onnxkiln /opt/onnxkiln
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --quiet --no-cache-dir --no-deps /wheel/*.whl \
    && onnxkiln prepare
USER 10001:10001

FROM runtime AS cpu
COPY --from=cpu-libraries /opt/onnxkiln /opt/onnxkiln
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --quiet --no-cache-dir --no-deps /wheel/*.whl \
    && onnxkiln prepare
USER 10001:10001
