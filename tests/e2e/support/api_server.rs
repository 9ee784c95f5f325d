//! A stand-in for the API server, which can be taken down at once. It is also a proxy to itself.

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Default)]
pub struct ApiState {
    /// Without a list, it is down.
    pub pods: Option<Vec<Value>>,
    /// The first line of each.
    pub requests: Vec<String>,
    /// They stay open, and silent.
    watches: Vec<TcpStream>,
}

pub struct ApiServer {
    pub address: String,
    pub state: Arc<Mutex<ApiState>>,
}

fn answer(mut stream: TcpStream, state: &Mutex<ApiState>) -> std::io::Result<()> {
    let lines = BufReader::new(stream.try_clone()?).lines().map_while(Result::ok);
    let Some(request) = Vec::from_iter(lines.take_while(|line| !line.is_empty())).into_iter().next() else {
        return Ok(());
    };
    state.lock().unwrap().requests.push(request.clone());
    if request.starts_with("CONNECT") {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return answer(stream, state);
    }
    let mut state = state.lock().unwrap();
    let Some(pods) = &state.pods else { return Ok(()) };
    stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
    if request.contains("watch=true") {
        state.watches.push(stream);
        return Ok(());
    }
    write!(stream, "{}", json!({"metadata": {"resourceVersion": "1"}, "items": pods}))
}

impl ApiServer {
    pub fn start(pods: Option<Vec<Value>>) -> Self {
        let (listener, state) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(ApiState { pods, ..ApiState::default() })));
        let server = Self { address: listener.local_addr().unwrap().to_string(), state: state.clone() };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(stream, &state))));
        server
    }

    pub fn kubeconfig(server: &str) -> String {
        let cluster = json!([{"name": "c", "cluster": {"server": format!("http://{server}")}}]);
        json!({"clusters": cluster, "contexts": [{"name": "c", "context": {"cluster": "c"}}], "current-context": "c"})
            .to_string()
    }
}
