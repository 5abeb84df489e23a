//! A TCP proxy on loopback that stands for the network, and for the address that nodes dial.
//!
//! It runs on threads, whose sleeps are finer than Tokio's millisecond.

use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::process::free_port;

const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_TRANSIT: usize = 64;
const TO_SERVER: usize = 0;

#[derive(Default)]
struct State {
    target: u16,
    round_trip: Duration,
    megabits: Option<u32>,
    /// When each direction has carried all that it has been given.
    free_at: [Option<Instant>; 2],
    is_stalled: bool,
    is_closed: bool,
    opened: usize,
    /// The client's end of each connection, and then the server's.
    sockets: HashMap<usize, [Arc<TcpStream>; 2]>,
    /// The next connection whose client sends these bytes is held.
    mark: Option<Vec<u8>>,
    /// The connections whose clients' bytes wait.
    held: HashSet<usize>,
    /// The open connections that are held, or once were. Only the server ends them.
    late: HashSet<usize>,
    /// All that has passed, in either direction, since `record`.
    recording: Option<Vec<u8>>,
}

#[derive(Default)]
struct Network {
    state: Mutex<State>,
    resumed: Condvar,
}

/// Dropping it ends its connections.
pub struct Proxy {
    pub port: u16,
    network: Arc<Network>,
}

impl Proxy {
    pub fn new(target: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), network: Arc::default() };
        proxy.point_at(target);
        proxy.set_latency(round_trip);
        let network = proxy.network.clone();
        spawn(move || {
            let clients = listener.incoming().take_while(|_| !network.state.lock().is_closed);
            clients.flatten().for_each(|client| network.join(client));
        });
        proxy
    }

    /// New connections go there. Those that are open stay where they are.
    pub fn point_at(&self, target: u16) {
        self.network.state.lock().target = target;
    }

    pub fn set_latency(&self, round_trip: Duration) {
        self.network.state.lock().round_trip = round_trip;
    }

    /// Megabits a second in each direction, which all connections share.
    pub fn set_bandwidth(&self, megabits: Option<u32>) {
        self.network.state.lock().megabits = megabits;
    }

    /// While it is stalled, bytes wait and connections stay open.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.network.state.lock().is_stalled = is_stalled;
        self.network.resumed.notify_all();
    }

    /// Holds back what clients send on the connections that are open now. New ones work.
    pub fn hold_open_connections(&self) {
        let mut state = self.network.state.lock();
        for id in Vec::from_iter(state.sockets.keys().copied()) {
            state.hold(id);
        }
    }

    /// Holds back the next request that has `mark` in it, and all that follows on its connection.
    pub fn hold_from(&self, mark: &str) {
        self.network.state.lock().mark = Some(mark.into());
    }

    pub fn is_holding(&self) -> bool {
        !self.network.state.lock().held.is_empty()
    }

    /// Ends the held connections for their clients. The server does not learn of it yet.
    pub fn hang_up_on_held(&self) {
        let state = self.network.state.lock();
        let held = state.held.iter().filter_map(|id| state.sockets.get(id));
        held.for_each(|[client, _]| _ = client.shutdown(Shutdown::Both));
    }

    /// Delivers what was held back, even if its client has hung up since.
    pub fn release(&self) {
        let mut state = self.network.state.lock();
        state.mark = None;
        state.held.clear();
        self.network.resumed.notify_all();
    }

    /// The connections that were held and are still open. If the client has hung up, the server
    /// closes such a connection only when it has run all that came on it.
    pub fn late(&self) -> usize {
        self.network.state.lock().late.len()
    }

    /// Ends every connection, and loses the bytes that are on their way.
    pub fn cut(&self) {
        let state = self.network.state.lock();
        state.sockets.values().flatten().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    pub fn record(&self) {
        self.network.state.lock().recording = Some(Vec::new());
    }

    /// Whether these bytes have passed since `record`.
    pub fn has_carried(&self, text: &str) -> bool {
        let state = self.network.state.lock();
        state.recording.as_ref().unwrap().windows(text.len()).any(|it| it == text.as_bytes())
    }

    /// The connections that it has ever been asked for.
    pub fn opened(&self) -> usize {
        self.network.state.lock().opened
    }

    pub fn open(&self) -> usize {
        self.network.state.lock().sockets.len()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.network.state.lock().is_closed = true;
        self.cut();
        self.set_stalled(false);
        self.release();
        // This wakes the thread that accepts.
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl State {
    fn hold(&mut self, id: usize) {
        if self.sockets.contains_key(&id) {
            self.held.insert(id);
            self.late.insert(id);
        }
    }
}

impl Network {
    fn join(self: &Arc<Self>, client: TcpStream) {
        let mut state = self.state.lock();
        state.opened += 1;
        let Ok(server) = TcpStream::connect(("127.0.0.1", state.target)) else { return };
        let (id, ends) = (state.opened, [client, server].map(Arc::new));
        state.sockets.insert(id, ends.clone());
        for direction in [0, 1] {
            let (from, to) = (ends[direction].clone(), ends[1 - direction].clone());
            _ = to.set_nodelay(true);
            let (network, (chunks, in_transit)) =
                (self.clone(), mpsc::sync_channel(CHUNKS_IN_TRANSIT));
            spawn(move || {
                let mut buffer = vec![0; CHUNK_BYTES];
                while let Ok(count @ 1..) = (&*from).read(&mut buffer)
                    && chunks.send((Instant::now(), buffer[..count].to_vec())).is_ok()
                {
                }
            });
            spawn(move || {
                for (sent, chunk) in in_transit {
                    if direction == TO_SERVER {
                        network.wait_while_held(id, &chunk);
                    }
                    network.state.lock().recording.iter_mut().for_each(|all| all.extend(&chunk));
                    network.carry(direction, sent, chunk.len());
                    // An answer to a client that has gone must not end a late delivery.
                    if (&*to).write_all(&chunk).is_err()
                        && (direction == TO_SERVER || !network.state.lock().late.contains(&id))
                    {
                        break;
                    }
                }
                network.end(id, direction);
            });
        }
    }

    fn wait_while_held(&self, id: usize, chunk: &[u8]) {
        let mut state = self.state.lock();
        if state.mark.take_if(|mark| chunk.windows(mark.len()).any(|it| it == *mark)).is_some() {
            state.hold(id);
        }
        self.resumed.wait_while(&mut state, |state| state.held.contains(&id));
    }

    /// One direction has nothing more to carry.
    fn end(&self, id: usize, direction: usize) {
        let mut state = self.state.lock();
        if direction == TO_SERVER && state.late.contains(&id) {
            // Closing both ways would reset the connection, perhaps before the server has read all.
            _ = state.sockets[&id][1].shutdown(Shutdown::Write);
            return;
        }
        state.late.remove(&id);
        let ends = state.sockets.remove(&id);
        ends.iter().flatten().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Waits until a chunk has arrived.
    fn carry(&self, direction: usize, sent: Instant, bytes: usize) {
        let mut state = self.state.lock();
        self.resumed.wait_while(&mut state, |state| state.is_stalled);
        let mut arrival = sent + state.round_trip / 2;
        if let Some(megabits) = state.megabits {
            // Starting a little in the past makes up for sleeps that overshoot.
            let earliest = arrival.max(Instant::now() - Duration::from_millis(1));
            arrival = state.free_at[direction].map_or(earliest, |free| free.max(earliest))
                + Duration::from_micros(8 * bytes as u64) / megabits;
            state.free_at[direction] = Some(arrival);
        }
        drop(state);
        sleep(arrival.saturating_duration_since(Instant::now()));
    }
}
