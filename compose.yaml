# A server and three sites on the generated sample files. docs/deployment.md has the commands.
name: fl-app

x-common: &common
  build: .
  init: true
  # Docker cannot tell a crash from a revoked site, so the restarts have a limit.
  restart: on-failure:20

services:
  provision:
    build: .
    profiles: [setup]
    command: provision server=server sites=alder,birch,cedar task=fraud data.label=fraud output=/kits
    volumes:
      - kits:/kits

  # Each of the others sees its own kit only.
  server:
    <<: *common
    command: serve /kit
    volumes:
      - { type: volume, source: kits, target: /kit, volume: { subpath: server } }
      - outputs:/outputs

  alder:
    <<: *common
    command: site /kit /data.csv
    volumes:
      - { type: volume, source: kits, target: /kit, volume: { subpath: alder } }
      - ./data/banks/alder.csv:/data.csv:ro

  birch:
    <<: *common
    command: site /kit /data.csv
    volumes:
      - { type: volume, source: kits, target: /kit, volume: { subpath: birch } }
      - ./data/banks/birch.csv:/data.csv:ro

  cedar:
    <<: *common
    command: site /kit /data.csv
    volumes:
      - { type: volume, source: kits, target: /kit, volume: { subpath: cedar } }
      - ./data/banks/cedar.csv:/data.csv:ro

volumes:
  kits:
  outputs:
