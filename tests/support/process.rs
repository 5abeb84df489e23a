//! A server process of our own, on a free loopback port.

use std::fs::File;
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::net::TcpSocket;

/// A port below the range that the system gives to outgoing connections, so it stays free while
/// its server is down. So is the one 10,000 higher, which a cluster's bus takes.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = (std::process::id() % 50) as u16 * 200;
    let mut ports =
        std::iter::repeat_with(|| 12_000 + (first + TAKEN.fetch_add(1, SeqCst)) % 10_000);
    ports.find(|&port| is_free(port) && is_free(port + 10_000)).unwrap()
}

/// It binds without listening. A child that another test is starting holds a copy of the socket
/// for a moment, and a listening copy would pass for the server that the port is meant for.
fn is_free(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).is_ok()
}

/// The output of a command that must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn wait_for(what: &str, mut is_ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_ready() {
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Dropping it stops the server and removes its folder.
pub struct Process {
    pub port: u16,
    command: Command,
    stop_signal: &'static str,
    child: Option<Child>,
    folder: TempDir,
}

impl Process {
    /// `command` gets the server's folder and port.
    pub fn start(stop_signal: &'static str, command: impl FnOnce(&Path, u16) -> Command) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let mut process =
            Self { port, command: command(folder.path(), port), stop_signal, child: None, folder };
        process.restart();
        process
    }

    pub fn restart(&mut self) {
        self.stop();
        let (path, command) = (self.folder.path().join("log"), &mut self.command);
        let log = File::create(&path).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        self.child = Some(child);
        wait_for("a server to listen", || {
            let status = self.child.as_mut().and_then(|child| child.try_wait().unwrap());
            assert!(status.is_none(), "{}", self.log());
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
    }

    /// What it has printed since it last started.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// Sends a signal to the server, and then to the processes that it started.
    pub fn signal(&self, signal: &str) {
        let Some(id) = self.child.as_ref().map(|child| child.id().to_string()) else { return };
        _ = Command::new("kill").args(["-s", signal, &id]).output();
        let children = Command::new("pgrep").args(["-P", &id]).output().unwrap().stdout;
        let children = String::from_utf8(children).unwrap();
        _ = Command::new("kill").args(["-s", signal]).args(children.lines()).output();
    }

    pub fn stop(&mut self) {
        self.signal("CONT");
        self.signal(self.stop_signal);
        self.child.take().map(|mut child| child.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}
