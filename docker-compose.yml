# `docker compose up` trains examples/compose.toml over mutual TLS, into ./runs/compose.
# docs/deployment.md says how to change the experiment and the number of clients.
name: fedpareto

x-service: &service
  image: ${FEDPARETO_IMAGE:-localhost/fedpareto}
  pull_policy: never
  cap_drop: [ALL]
  # Docker may hand containers the host's proxy, which does not know the name `server`.
  environment: &environment { OMP_NUM_THREADS: "1", no_grpc_proxy: server }

x-client: &client
  <<: *service
  restart: on-failure:5
  stop_grace_period: 1m
  # A site's ledger must outlast its container, and each run's state.
  environment: { <<: *environment, XDG_STATE_HOME: /state/.ledger }
  command: >-
    client --server server:9092 --credentials /credentials --agreed /experiment.toml
    --state /state/${RUN:-compose}
  depends_on: &provisioned
    provision: { condition: service_completed_successfully }

services:
  # Each volume is mounted where `provision` writes its owner's folder.
  provision:
    <<: *service
    build: .
    network_mode: none
    user: root  # only to hand the new volumes to the image's user, and ./runs to you
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETUID, SETGID]
    entrypoint: [sh, -ec]
    command:
      - >-
        mkdir -p "/runs/${RUN:-compose}";
        chown --reference=/yours /runs "/runs/${RUN:-compose}";
        chown 10001 "/runs/${RUN:-compose}" /keys/clients/*;
        chmod g+ws "/runs/${RUN:-compose}";
        exec setpriv --reuid 10001 --regid 10001 --clear-groups
        fedpareto provision --renew --out /keys --host server $$(ls /keys/clients | sed 's/^/--client=/')
    volumes:
      - ./docker-compose.yml:/yours:ro,z  # shows who owns the project
      - ./runs:/runs:z
      - authority:/keys/authority
      - server-key:/keys/server
      - client-0-key:/keys/clients/client-0
      - client-1-key:/keys/clients/client-1
      - client-2-key:/keys/clients/client-2

  server:
    <<: *service
    depends_on: *provisioned
    restart: on-failure:5
    stop_grace_period: 1m  # to write the model and the report
    environment: { <<: *environment, FEDPARETO_SHARE_WITH_GROUP: "1" }
    entrypoint: [sh, -c, 'umask 002; exec fedpareto "$$@"', sh]  # so that your group can write
    # --resume starts afresh in an empty folder, and goes on with a run that was stopped.
    command: server /experiment.toml --out /run-folder --listen 0.0.0.0:9092 --credentials /credentials --resume
    volumes:
      - &experiment ${EXPERIMENT:-./examples/compose.toml}:/experiment.toml:ro,z
      - ./runs/${RUN:-compose}:/run-folder:z
      - server-key:/credentials:ro

  client-0:
    <<: *client
    volumes: [*experiment, "client-0-key:/credentials:ro", "client-0-state:/state"]
  client-1:
    <<: *client
    volumes: [*experiment, "client-1-key:/credentials:ro", "client-1-state:/state"]
  client-2:
    <<: *client
    volumes: [*experiment, "client-2-key:/credentials:ro", "client-2-state:/state"]

volumes:
  authority:
  server-key:
  client-0-key:
  client-0-state:
  client-1-key:
  client-1-state:
  client-2-key:
  client-2-state:
