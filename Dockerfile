# docker build -t bidsight .                        scores, serves and learns; no PyTorch
# docker build -t bidsight-train --target train .   also trains

FROM python:3.14-slim-trixie AS base
ENV PATH=/opt/bidsight/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m venv /opt/bidsight && /opt/bidsight/bin/pip install --constraint constraints.txt .

FROM build AS build-train
# PyTorch's default wheel brings CUDA. Give its CPU index here for a far smaller image.
ARG PIP_EXTRA_INDEX_URL
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint constraints.txt ".[train]"

FROM base AS runtime
# With this Redis, a container that is given no BIDSIGHT_REDIS still learns.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 bidsight \
    && install --directory --owner bidsight /models /state
USER 10001
WORKDIR /home/bidsight
# Training replaces a bundle's folder by renaming it, so mount /models, never /models/model.
ENV BIDSIGHT_BUNDLE=/models/model BIDSIGHT_STATE=/state BIDSIGHT_HOST=0.0.0.0
ENTRYPOINT ["bidsight"]

FROM runtime AS train
COPY --from=build-train /opt/bidsight /opt/bidsight
# Under `docker run --user`, PyTorch still needs a user name, and Matplotlib a folder.
ENV USER=bidsight MPLCONFIGDIR=/tmp/matplotlib

FROM runtime AS serve
COPY --from=build /opt/bidsight /opt/bidsight
EXPOSE 8000
HEALTHCHECK --interval=5s --start-period=30s \
    CMD ["python", "-c", "import os, urllib.request as u; u.urlopen(f\"http://127.0.0.1:{os.getenv('BIDSIGHT_PORT', 8000)}/readyz\")"]
CMD ["serve"]
