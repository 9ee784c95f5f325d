//! Which user of this host is at the other end of a connection, and whether they may read profiles.

use crate::pace::Pace;
use nix::unistd::{Group, Uid, User};
use procfs::{FromReadSI, current_system_info, net::TcpNetEntries};
use std::io::{self, BufRead, BufReader};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs::File, net::SocketAddr};
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;

/// The kernel walks all its sockets for a lookup. Those may take one part in this many of the time, after a burst.
const PARTS: u32 = 10;
const BURST: Duration = Duration::from_secs(3);
static LOOKUPS: LazyLock<Mutex<Pace>> = LazyLock::new(|| Mutex::new(Pace::new(BURST * PARTS)));

pub(crate) struct Connection {
    pub client: SocketAddr,
    server: SocketAddr,
    owner: OnceCell<u32>,
}

/// `sock_diag` would be faster, but it may be a module that isn't loaded.
fn owner_in(table: &str, client: SocketAddr, server: SocketAddr) -> io::Result<Option<u32>> {
    let port = format!(":{:04X} ", client.port());
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let lines = match File::open(table) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => BufReader::with_capacity(64 << 10, file?).lines(),
    };
    for line in lines.filter(|line| line.as_ref().map_or(true, |line| line.contains(&port))) {
        let with_heading = format!("\n{}", line?);
        let entries =
            TcpNetEntries::from_read(with_heading.as_bytes(), current_system_info()).map_err(io::Error::other)?;
        let mut ours = entries
            .0
            .iter()
            .filter(|it| [it.local_address, it.remote_address].map(plain) == [client, server].map(plain));
        // A socket that its owner has closed has no inode, and shows as root's.
        if let Some(socket) = ours.find(|socket| socket.inode != 0) {
            return Ok(Some(socket.uid));
        }
    }
    Ok(None)
}

fn owner(client: SocketAddr, server: SocketAddr) -> io::Result<u32> {
    let mut found =
        ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|it| owner_in(it, client, server).transpose());
    found.next().unwrap_or_else(|| Err(io::Error::other("its socket isn't in /proc/net/tcp")))
}

impl Connection {
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        Self { client, server, owner: OnceCell::new() }
    }

    /// The uid that made the client's socket.
    pub async fn owner(&self) -> io::Result<u32> {
        let (client, server) = (self.client, self.server);
        let look_up = async move {
            let pace = LOOKUPS.lock().await;
            pace.admit(Duration::ZERO).await;
            // The work keeps the lock and pays its price, also if its client leaves.
            let work = spawn_blocking(move || {
                let began = Instant::now();
                let found = owner(client, server);
                pace.charge(began.elapsed() * PARTS);
                found
            });
            work.await?
        };
        self.owner.get_or_try_init(|| look_up).await.copied()
    }
}

/// Root, our own user, and the one who started us with `sudo`.
pub(crate) fn is_ours(uid: u32) -> bool {
    let by_sudo = std::env::var("SUDO_UID").ok().and_then(|text| text.parse().ok());
    uid == 0 || uid == rustix::process::geteuid().as_raw() || Some(uid) == by_sudo
}

/// By the host's lists of users and groups as they are now, so a new member needn't log in again. It may block.
pub(crate) fn is_member(uid: u32, group: &str) -> bool {
    let both = User::from_uid(Uid::from_raw(uid)).ok().flatten().zip(Group::from_name(group).ok().flatten());
    both.is_some_and(|(user, group)| user.gid == group.gid || group.mem.contains(&user.name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_client_is_known_over_either_family_until_it_closes_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        for host in ["127.0.0.1", "[::ffff:127.0.0.1]"] {
            let Ok(socket) = TcpStream::connect(format!("{host}:{}", server.port())) else {
                assert_ne!(host, "127.0.0.1");
                continue;
            };
            let (_accepted, client) = listener.accept().unwrap();
            assert_eq!(owner(client, server).unwrap(), rustix::process::geteuid().as_raw());
            drop(socket);
            assert!(owner(client, server).is_err());
        }
    }
}
