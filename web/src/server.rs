//! Accepts connections and reads their requests, within limits of number, size, time and rate.

use crate::{local_user::Connection, pace::Pace, tls::Tls};
use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt::set_tcp_user_timeout;
use std::net::IpAddr;
use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::{net::TcpListener, time::timeout};

const MAX_CONNECTIONS: usize = 256;
const MAX_FROM_ONE_ADDRESS: usize = 64;
/// For a request's line and headers.
const MAX_HEAD_BYTES: usize = 48 << 10;
/// How long a client may keep us waiting.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The time between two connections or requests, once a burst is over.
const SPACING: Duration = Duration::from_millis(2);
const BURST: u32 = 1000;

/// Each open connection holds a clone of its address's token.
#[derive(Default)]
struct Clients(HashMap<IpAddr, Arc<()>>);

impl Clients {
    fn admit(&mut self, address: IpAddr) -> Option<Arc<()>> {
        let open = |token: &Arc<()>| Arc::strong_count(token) - 1;
        self.0.retain(|_, token| open(token) > 0);
        let all: usize = self.0.values().map(open).sum();
        let token = self.0.entry(address).or_default();
        (all < MAX_CONNECTIONS && open(token) < MAX_FROM_ONE_ADDRESS).then(|| token.clone())
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: Arc<Connection>,
    routes: Router,
    pace: Arc<Pace>,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request| {
        request.extensions_mut().insert(connection.clone());
        let (routes, pace) = (routes.clone(), pace.clone());
        async move {
            pace.admit(SPACING).await;
            routes.call(request).await
        }
    });
    let mut http = http1::Builder::new();
    // With vectored writes an answer isn't copied, so it lives, and counts, until it has been sent.
    http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_header_size(MAX_HEAD_BYTES).writev(true);
    // What goes wrong here is the client's matter.
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}

pub(crate) async fn serve(mut socket: TcpListener, routes: Router, mut tls: Option<Tls>) -> Infallible {
    let (mut clients, pace) = (Clients::default(), Arc::new(Pace::new(SPACING * BURST)));
    loop {
        let (stream, client) = Listener::accept(&mut socket).await;
        pace.admit(SPACING).await;
        let Some(place) = clients.admit(client.ip()) else { continue };
        let Ok(acceptor) = tls.as_mut().map_or(Ok(None), Tls::acceptor) else { continue };
        // The kernel then ends a connection whose client has stopped reading.
        if set_tcp_user_timeout(&stream, TIMEOUT.as_millis() as u32).is_err() {
            continue;
        }
        let Ok(connection) = stream.local_addr().map(|server| Arc::new(Connection::new(client, server))) else {
            continue;
        };
        let (routes, pace) = (routes.clone(), pace.clone());
        tokio::spawn(async move {
            let _place = place;
            match acceptor {
                None => converse(stream, connection, routes, pace).await,
                Some(acceptor) => {
                    if let Ok(Ok(stream)) = timeout(TIMEOUT, acceptor.accept(stream)).await {
                        converse(stream, connection, routes, pace).await;
                    }
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_one_address_nor_all_pass_their_number_of_connections() {
        let mut clients = Clients::default();
        let mut connect = |host| (0..99).filter_map(|_| clients.admit([127, 0, 0, host].into())).collect::<Vec<_>>();
        let open = [1, 2, 3, 4, 5].map(&mut connect);
        assert_eq!(open.each_ref().map(Vec::len), [64, 64, 64, 64, 0]);
        drop(open);
        assert_eq!(connect(5).len(), 64);
    }
}
