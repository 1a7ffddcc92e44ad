# Build from the root of the repository: docker build -f deploy/Dockerfile -t gradmill .
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# It runs nothing, so any image with glibc and libgcc will do.
FROM ${RUNTIME_IMAGE} AS runtime
# A new volume takes this folder's owner.
COPY --chown=65532:65532 deploy/volume /data
WORKDIR /data
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/gradmill"]

# With --target prebuilt, it takes a binary that lies at the root of the context. Without
# BuildKit this stage also runs for the default target, and fails unless some source is there.
FROM runtime AS prebuilt
COPY .dockerignore gradmill* /usr/local/bin/

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin gradmill

FROM runtime
# For S3 over HTTPS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/gradmill /usr/local/bin/
