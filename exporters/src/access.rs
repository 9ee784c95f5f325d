//! What gets a request past a server's door: its headers and its TLS. Their files are read anew for each request.

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, ClientBuilder, Identity};
use sojourn_config::{Destination, Secret, Tls, read_file, read_headers};
use std::path::PathBuf;

/// Shorter text is no secret, and hiding it would garble a server's words.
const SHORTEST_SECRET: usize = 4;
const TENANT_HEADER: &str = "x-scope-orgid";

pub struct Credentials {
    pub headers: HeaderMap,
    secrets: Vec<String>,
}

fn secret(key: &str, given: &Option<Secret>, file: &Option<PathBuf>) -> Result<Option<String>, String> {
    let read = file.as_deref().map(Secret::read).transpose().map_err(|problem| format!("{key}: {problem}"))?;
    Ok(read.as_ref().or(given.as_ref()).map(|secret| secret.expose().into()))
}

impl Credentials {
    pub fn read(destination: &Destination) -> Result<Self, String> {
        let (login, url) = (&destination.login, destination.url.as_ref());
        let decoded = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let from_url = url.filter(|url| !url.username().is_empty() || url.password().is_some());
        let (username, password) = match &login.username {
            Some(name) => (Some(name.clone()), secret("password_file", &login.password, &login.password_file)?),
            None => (from_url.map(|url| decoded(url.username())), from_url.and_then(|url| url.password()).map(decoded)),
        };
        let basic =
            username.map(|name| BASE64_STANDARD.encode(format!("{name}:{}", password.as_deref().unwrap_or_default())));
        let token = secret("bearer_token_file", &login.bearer_token, &login.bearer_token_file)?;
        let from_file = destination.headers_file.as_deref().map(read_headers).transpose();
        let from_file = from_file.map_err(|problem| format!("headers_file: {problem}"))?.unwrap_or_default();

        let given =
            destination.headers.iter().chain(&from_file).map(|(name, value)| (&**name, value.expose().to_owned()));
        let basic = basic.map(|encoded| ("authorization", format!("Basic {encoded}")));
        let bearer = token.map(|token| ("authorization", format!("Bearer {token}")));
        let tenant = destination.tenant.clone().map(|tenant| (TENANT_HEADER, tenant));
        let mut credentials = Self { headers: HeaderMap::new(), secrets: password.into_iter().collect() };
        for (name, value) in given.chain(basic).chain(bearer).chain(tenant) {
            let invalid = || format!("headers: {name} is not a valid header");
            let mut header = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| invalid())?;
            header.set_sensitive(true);
            let name = HeaderName::try_from(name).map_err(|_| invalid())?;
            if name != TENANT_HEADER {
                credentials.secrets.extend(value.rsplit(' ').next().map(Into::into));
            }
            credentials.headers.try_insert(name, header).map_err(|_| invalid())?;
        }
        credentials.secrets.extend(url.into_iter().flat_map(|url| url.query_pairs()).map(|(_, value)| value.into()));
        Ok(credentials)
    }

    /// A server may repeat what it was sent.
    pub fn hide_in(&self, words: &str) -> String {
        let secrets = self.secrets.iter().filter(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.fold(words.into(), |words, secret| words.replace(secret, "<hidden>"))
    }
}

/// The content of the TLS files.
#[derive(PartialEq)]
pub struct Pems([Option<Vec<u8>>; 3]);

impl Pems {
    pub fn read(tls: &Tls) -> Result<Self, String> {
        let read = |key, path: &Option<PathBuf>| {
            let text = path.as_deref().map(read_file).transpose().map_err(|problem| format!("tls.{key}: {problem}"))?;
            Ok::<_, String>(text.map(|bytes| sojourn_model::text::decode_file(&bytes).into_bytes()))
        };
        Ok(Self([read("ca_file", &tls.ca_file)?, read("cert_file", &tls.cert_file)?, read("key_file", &tls.key_file)?]))
    }

    pub fn apply(&self, mut builder: ClientBuilder) -> Result<ClientBuilder, String> {
        let [authorities, certificate, key] = &self.0;
        if let Some(pem) = authorities {
            let found = Certificate::from_pem_bundle(pem).ok().filter(|found| !found.is_empty());
            builder = builder.tls_certs_only(found.ok_or("tls.ca_file: the file holds no certificate in PEM form")?);
        }
        if let Some((certificate, key)) = certificate.as_ref().zip(key.as_ref()) {
            let identity = Identity::from_pem(&[certificate, &b"\n"[..], key].concat());
            builder = builder.identity(
                identity.map_err(|_| "tls.cert_file and tls.key_file: expected a certificate and a key in PEM form")?,
            );
        }
        Ok(builder)
    }
}
