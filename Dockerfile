FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package sandpool

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/sandpool /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["sandpool"]
CMD ["controller"]
