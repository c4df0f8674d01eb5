# To build offline, name a local BASE_IMAGE, put every dependency's wheel in wheels/, and set
# PIP_OPTIONS=--no-index. For torch's CPU build, which spares the image CUDA, set
# PIP_OPTIONS=--extra-index-url=URL, with the URL that PyTorch's install page gives for CPU.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ARG PIP_OPTIONS=""
RUN python3 -m venv /opt/fedpareto
WORKDIR /source
COPY . .
RUN /opt/fedpareto/bin/pip install --no-cache-dir ${PIP_OPTIONS} \
    --find-links wheels --constraint constraints.txt .

FROM ${BASE_IMAGE}
COPY --from=build /opt/fedpareto /opt/fedpareto
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home fedpareto \
    && install -d -o fedpareto -m 700 /keys /keys/authority /keys/server /keys/clients /credentials /state
USER 10001
WORKDIR /home/fedpareto
ENV PATH=/opt/fedpareto/bin:$PATH PYTHONUNBUFFERED=1
ENTRYPOINT ["fedpareto"]
