# One image for the server and the sites. docs/deployment.md says how to use it.
FROM python:3.11-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 nginx-light \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home fl-app \
    && install --directory --owner fl-app /kits /outputs
USER fl-app
WORKDIR /
ENTRYPOINT ["fl-app"]
