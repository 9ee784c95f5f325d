# Run `make dist` first, and give it target/dist as the context. `make image` does both, and needs no Docker.
FROM scratch
ARG TARGETARCH
COPY ca-certificates.crt /etc/ssl/certs/
COPY image/${TARGETARCH:-amd64}/sojourn /usr/bin/sojourn
ENV PATH=/usr/bin
LABEL org.opencontainers.image.title=sojourn org.opencontainers.image.licenses="MIT OR Apache-2.0"
WORKDIR /tmp
ENTRYPOINT ["sojourn"]
CMD ["run"]
