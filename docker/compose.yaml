# numd on one GPU, and a trainer that maps its weights from it. docs/operate/containers.md says
# how to make the two secrets.
#
#   NUMD_GPU        the card, by index or UUID; both containers must have the same one
#   NUMD_RAM        the daemon's limit on host memory, which must count the checkpoints
#   NUMD_PUBLISH    where the host serves numd
#   TRAINER_IMAGE   any image with NumPy and torch 2.6 or later

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${NUMD_GPU:-0}"]
          capabilities: [gpu]

services:
  numd:
    image: numd:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cuda
    deploy: *gpu
    environment:
      NUMD_CONFIG: /run/secrets/clients
      # The default is an abstract name, which no other container can reach.
      NUMD_MAP_SOCKET: /run/numd/map.sock
    secrets: [clients]
    ports: ["${NUMD_PUBLISH:-127.0.0.1:7878}:7878"]
    volumes:
      - state:/var/lib/numd
      - map:/run/numd
    # numd takes a quarter of this as --host-memory, and gives checkpoints three quarters of that.
    # A live run holds up to three, so the limit should be 16 times the size of one.
    mem_limit: ${NUMD_RAM:-32g}
    # A GPU fault ends the daemon, and a new one restores the snapshots and the runs.
    restart: unless-stopped
    # A stop finishes the queues and writes every client's snapshot and checkpoints.
    stop_grace_period: 10m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  trainer:
    profiles: [train]
    image: ${TRAINER_IMAGE:-pytorch/pytorch:2.6.0-cuda12.6-cudnn9-runtime}
    deploy: *gpu
    depends_on:
      numd: {condition: service_healthy}
    environment:
      NUMD_URL: http://numd:7878
      PYTHONPATH: /opt/numd/src
    secrets: [token]
    volumes:
      # numd tells clients the socket's path, so it must be the same here.
      - map:/run/numd:ro
      - ../clients/python/src:/opt/numd/src:ro
      - ./trainer.py:/opt/numd/trainer.py:ro
    command: [python, /opt/numd/trainer.py, /run/secrets/token]
    # A trainer that was killed, or whose daemon was, carries on from its last checkpoint. The
    # count ends the retries of a script that fails every time.
    restart: on-failure:10
    read_only: true
    tmpfs: [/tmp]

secrets:
  clients: {file: secrets/clients.json}
  token: {file: secrets/token}

# Named outright, or they would be called after this folder, like any other project's docker/.
volumes:
  state: {name: numd-state}
  map: {name: numd-map}
