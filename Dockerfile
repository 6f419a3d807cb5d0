# The same files and settings as scripts/image.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN scripts/image-root /image "$(scripts/build-release)" /usr/share/ca-certificates/mozilla

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENV PATH=/usr/local/bin
ENTRYPOINT ["sandpool"]
CMD ["controller"]
