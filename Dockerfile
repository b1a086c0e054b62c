# docker build --target cpu --tag gpt2-server:cpu .
# docker build --target cuda --tag gpt2-server:cuda .

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv \
    && useradd --uid 10001 --user-group --home-dir /cache gpt2 \
    && install --directory --owner gpt2 --group gpt2 /cache
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    GPT2_HOST=0.0.0.0 \
    GPT2_PORT=8000 \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    XDG_CACHE_HOME=/cache
COPY constraints.txt /opt/
VOLUME /cache
EXPOSE 8000
# The first start downloads the weights and compiles the kernels. http.client, unlike urllib, ignores HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GPT2_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gpt2-server"]
CMD ["serve"]

FROM base AS wheel
COPY pyproject.toml README.md LICENSE gpt2_server.py /src/
COPY app /src/app
COPY model /src/model
RUN pip wheel --no-deps --wheel-dir /opt/dist /src

# PyTorch brings the CUDA libraries and Triton, and the container runtime brings the driver. PyTorch's default build
# needs driver 580 and a card of sm_75. For older ones, give TORCH_INDEX=https://download.pytorch.org/whl/cu126.
FROM base AS cuda
# Triton compiles its launchers as it runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=
RUN pip install --constraint /opt/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY --from=wheel /opt/dist /opt/dist
RUN pip install --constraint /opt/constraints.txt /opt/dist/*.whl
# Without a card this image fails, rather than serve slowly. Some clusters mount the driver under /usr/local/nvidia.
ENV GPT2_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

# The last target is the default.
FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /opt/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY --from=wheel /opt/dist /opt/dist
RUN pip install --constraint /opt/constraints.txt /opt/dist/*.whl
USER 10001:10001
