# Any image with Python 3.11 or later, its venv module and libstdc++ will do.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml constraints.txt ./
# pip stays in a throwaway environment, so that the image carries no installer of its own.
# cel-python is left out, with all that it pulls in: only `simulate` uses it, for the selectors of claims.
RUN python3 -m venv /opt/installer \
 && python3 -m venv --without-pip /opt/numapin \
 && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
      | grep -v '^cel-python' >requirements.txt \
 && /opt/installer/bin/pip --python /opt/numapin/bin/python install --quiet --only-binary :all: \
      --requirement requirements.txt --constraint constraints.txt \
 && /opt/numapin/bin/python -c 'import grpc'
# A second copy of the Kubernetes client, for asyncio: unused, and a third of this layer.
RUN rm -r /opt/numapin/lib/python*/site-packages/kubernetes/aio

FROM dependencies AS agent
COPY README.md ./
COPY agent agent
RUN /opt/installer/bin/pip --python /opt/numapin/bin/python install --quiet --no-deps --root /staged .

FROM ${BASE_IMAGE}
# The root is read-only at run time, so bytecode that the base image lacks would be compiled at every start.
RUN python3 -m compileall -q -x '/(site-packages|tests?)/' "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# Two layers, so that a new release of the agent is a small download.
COPY --from=dependencies /opt/numapin /opt/numapin
COPY --from=agent /staged /
ENV PATH=/opt/numapin/bin:/usr/local/bin:/usr/bin:/bin
ENTRYPOINT ["numapin"]
