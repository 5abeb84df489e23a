//! A node whose network is cut in the middle of a write to PostgreSQL, which learns nothing of it.

use ebbcache::{SharedTable, Store, Table};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::MACHINE;
use crate::fleet::*;
use crate::servers::site::Kind;
use crate::servers::{pgbouncer, postgres};

const MARK: &str = "the write that is cut";
const CUTS_AT_ONCE: usize = 8;

/// The server acts only on whole messages. So these are all the places that differ to it: the end
/// of each message, and within each that has parameters, which a pooler passes on in parts.
fn places(messages: &[u8]) -> Vec<usize> {
    let (mut places, mut at) = (Vec::new(), 0);
    while let Some(&[kind, a, b, c, d]) = messages.get(at..at + 5) {
        let length = 1 + u32::from_be_bytes([a, b, c, d]) as usize;
        places.extend((kind == b'B').then_some(at + length / 2));
        at += length;
        places.push(at.min(messages.len()));
    }
    places
}

/// Of the request with the mark, it passes on what is before the `nth` place, and then nothing.
/// It tells whether the request has that many places.
async fn forward(client: TcpStream, port: u16, nth: usize, tell: UnboundedSender<bool>) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
    _ = client.set_nodelay(true).and(server.set_nodelay(true));
    let ((mut requests, mut to_client), (mut answers, mut to_server)) =
        (client.into_split(), server.into_split());
    let answer = async {
        _ = tokio::io::copy(&mut answers, &mut to_client).await;
        std::future::pending().await
    };
    let ask = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = requests.read(&mut buffer).await {
            let request = &buffer[..count];
            if request.windows(MARK.len()).any(|bytes| bytes == MARK.as_bytes()) {
                let place = places(request).get(nth).copied();
                _ = to_server.write_all(&request[..place.unwrap_or(0)]).await;
                _ = tell.send(place.is_some());
                std::future::pending::<()>().await;
            }
            _ = to_server.write_all(request).await;
        }
    };
    tokio::select! {
        () = ask => {}
        () = answer => {}
    }
}

async fn node(port: u16, prefix: &str, is_tagged: bool) -> SharedTable<u32, String> {
    let url = format!("{}?sslmode=disable", Kind::Postgres.url(port));
    let store = Store::builder(&url).prefix(prefix).pool_size(2).connect().await.unwrap();
    let builder = Table::builder().name("rows");
    let builder = if is_tagged { builder.tags_by(|_, _| ["all"]) } else { builder };
    let node = builder.build_shared(&store).await.unwrap();
    eventually(async || node.set(1, String::new()).await.is_ok()).await;
    node
}

/// Says whether there was such a place to cut at.
async fn fleet_writes_again(port: u16, is_tagged: bool, nth: usize) -> bool {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (near_port, (tell, mut told)) =
        (listener.local_addr().unwrap().port(), unbounded_channel());
    let mut network = JoinSet::new();
    network.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            connections.spawn(forward(client, port, nth, tell.clone()));
        }
    });
    let prefix = format!("{port} {is_tagged} {nth}");
    let (cut, other) =
        (node(near_port, &prefix, is_tagged).await, node(port, &prefix, is_tagged).await);
    network.spawn(async move { _ = cut.set(1, MARK.into()).await });
    let has_place = told.recv().await.unwrap();

    let writes = async { while other.set_many([(1, "".into()), (2, "".into())]).await.is_err() {} };
    assert!(timeout(ms(5_000), writes).await.is_ok(), "cut at place {nth}, tagged: {is_tagged}");
    has_place
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fleet_writes_again_wherever_the_cut_falls() {
    let _machine = MACHINE.write().await;
    let server = postgres::server(&[], &[]);
    let pooler = pgbouncer::before(&server);
    for (port, is_tagged) in [server.port, pooler.port].map(|it| [(it, true), (it, false)]).concat()
    {
        let mut places = 0;
        while places % CUTS_AT_ONCE == 0 {
            let cuts =
                (places..).take(CUTS_AT_ONCE).map(|nth| fleet_writes_again(port, is_tagged, nth));
            let found = join_all(cuts).await.into_iter().filter(|has_place| *has_place).count();
            places += found;
            if found == 0 {
                break;
            }
        }
        assert!(places >= if is_tagged { 12 } else { 4 }, "{places}");
    }
}
