ARG BASE_IMAGE=python:3.11-slim

FROM $BASE_IMAGE AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PIP_ONLY_BINARY=:all:
WORKDIR /source

COPY deploy/requirements-build.txt deploy/
RUN pip install --require-hashes -r deploy/requirements-build.txt
COPY deploy/requirements.txt deploy/
RUN python -m venv /opt/eagerly && /opt/eagerly/bin/pip install --require-hashes -r deploy/requirements.txt

COPY . .
# With no index, this fails if pyproject.toml asks for anything that the lock file lacks.
RUN python -m hatchling build --target wheel \
    && /opt/eagerly/bin/pip install --no-index "$(echo dist/*.whl)[gcs,s3]"
# For GPUs: --build-arg TORCH=torch==2.13.0. Its wheels bring the CUDA libraries, and are not in the lock file.
ARG TORCH=
RUN [ -z "$TORCH" ] || /opt/eagerly/bin/pip install "$TORCH"


FROM $BASE_IMAGE
RUN useradd --uid 10001 --no-log-init eagerly && install --directory --owner eagerly /data
COPY --from=build /opt/eagerly /opt/eagerly
COPY deploy/healthcheck.py /opt/eagerly/
ENV PATH=/opt/eagerly/bin:$PATH PYTHONUNBUFFERED=1 EAGERLY_DEFAULT_LISTEN=0.0.0.0:7470

# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /data
# A library that the base image lacks fails the build, and not every container.
RUN python -c "import eagerly"
EXPOSE 7470
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["python", "/opt/eagerly/healthcheck.py"]
# No shell stands in between, so SIGTERM reaches the server.
ENTRYPOINT ["eagerly"]
CMD ["worker"]
