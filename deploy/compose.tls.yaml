# Adds TLS to compose.yaml. All servers share one certificate, since their addresses are not known in advance.
x-tls: &tls
  environment:
    EAGERLY_TLS_CA: /tls/ca.pem
    EAGERLY_TLS_CERT: /tls/server.pem
    EAGERLY_TLS_KEY: /tls/server.key
    EAGERLY_TLS_SERVER_NAME: ${EAGERLY_TLS_SERVER_NAME:?set EAGERLY_TLS_SERVER_NAME to a name in the certificate}
  volumes:
    - ${EAGERLY_TLS_DIR:?set EAGERLY_TLS_DIR to the folder with ca.pem, server.pem and server.key}:/tls:ro

services:
  coordinator: *tls
  worker: *tls
