# The API, workers, PostgreSQL and S3 storage. docs/containers.md says what goes into .env.
name: onnxkiln

x-storage-keys: &storage-keys
  # No common word: logs and errors hide it wherever it appears.
  AWS_ACCESS_KEY_ID: KILNCOMPOSECLIENT
  AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:?write it into .env, as docs/containers.md shows}

x-shared-data: &shared-data
  <<: *storage-keys
  ONNXKILN_DATABASE_URL: postgresql://onnxkiln@postgres:5432/onnxkiln
  # Apart from the URL, where some characters would need escaping.
  PGPASSWORD: &database-password ${POSTGRES_PASSWORD:?write it into .env, as docs/containers.md shows}
  ONNXKILN_STORAGE_URL: s3://onnxkiln
  AWS_ENDPOINT_URL: http://storage:8333
  AWS_REGION: us-east-1

x-onnxkiln: &onnxkiln
  build: {context: ., target: cpu}
  env_file:
    - {path: .env, required: false}
  depends_on:
    postgres: {condition: service_healthy}
    storage: {condition: service_healthy}
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *onnxkiln
  command: [worker]
  environment:
    <<: *shared-data
    # A worker opens strangers' models, and needs none of these from .env.
    ONNXKILN_API_KEYS: ""
    ONNXKILN_WEBHOOK_SECRET_HUGGINGFACE: ""
    ONNXKILN_WEBHOOK_SECRET_GITHUB: ""
    ONNXKILN_WEBHOOK_SECRET_GITLAB: ""
    ONNXKILN_WEBHOOK_SECRET_CI: ""
    ONNXKILN_CALLBACK_SECRET: ""
    ONNXKILN_GITHUB_TOKEN: ""
    ONNXKILN_PUBLISH_TOKEN: ""
  # A job's scratch files lie in the container's own layer, so Docker's disk needs room for them.
  volumes:
    - models:/models
    - benchmark-lock:/lock

services:
  api:
    <<: *onnxkiln
    command: [serve, --host=0.0.0.0, --workers=0]
    environment:
      <<: *shared-data
      ONNXKILN_API_KEYS: ${ONNXKILN_API_KEYS:?write it into .env, as docs/containers.md shows}
    ports:
      - ${API_ADDRESS:-127.0.0.1:8000}:8000

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: onnxkiln
      # Read at the first start alone. To change it later, use ALTER ROLE.
      POSTGRES_PASSWORD: *database-password
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while it sets up a new database, the server answers on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=onnxkiln]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  # It creates the bucket at the first write, which every process of ours makes as it starts.
  storage:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # The master, the volumes and the filer ask for no key, so they stay on loopback.
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -volume.max=0
      - -volume.preStopSeconds=1
    environment: *storage-keys
    volumes:
      - artifacts:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

volumes:
  database:
  artifacts:
  models:
  benchmark-lock:
