# The command line, with its kernels compiled. docs/production.md says how to run it.
#
#     docker build --tag sparseloom .
ARG BASE=python:3.11-slim
FROM $BASE

# PyTorch's CPU build. The default one brings several GB of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /tmp/
RUN python3 -m venv /opt/sparseloom \
    && /opt/sparseloom/bin/pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" \
        --constraint /tmp/constraints.txt torch
ENV PATH=/opt/sparseloom/bin:$PATH

ARG EXTRAS=serve
COPY pyproject.toml README.md /tmp/source/
COPY src /tmp/source/src
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt "/tmp/source[$EXTRAS]"

# Kernels are kept for one kind of processor. This one is any with AVX2, so no machine has to compile them again.
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES=""
RUN sparseloom compile --quiet

# By number, so that Kubernetes can tell that it isn't root.
RUN useradd --create-home --uid 10001 sparseloom
USER 10001
WORKDIR /home/sparseloom
ENTRYPOINT ["sparseloom"]
CMD ["--help"]
