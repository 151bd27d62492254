FROM python:3.15-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/salesgraph \
    && /opt/salesgraph/bin/pip install --no-cache-dir --only-binary :all: --constraint constraints.txt '.[mcp]'

FROM python:3.15-slim
RUN useradd --create-home --uid 10001 salesgraph \
    && install -d -o salesgraph -g salesgraph -m 700 /data
COPY --from=build /opt/salesgraph /opt/salesgraph
# Only the embedded server uses /data, when SALESGRAPH_REDIS_URL is unset.
ENV PATH=/opt/salesgraph/bin:$PATH PYTHONUNBUFFERED=1 SALESGRAPH_DATA_DIR=/data
VOLUME /data
USER 10001
WORKDIR /home/salesgraph
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz', timeout=4)"]
ENTRYPOINT ["salesgraph"]
CMD ["serve", "--host", "0.0.0.0"]
