//! Redis Enterprise's standard policy, whose hash tag runs from a key's last `{` that has a `}`
//! after it, to its last `}`. A proxy stands in for that server.

use std::collections::{BTreeSet, HashSet};
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::spawn;

use ::redis::cluster_routing::Slot;
use futures::StreamExt;
use tokio::time::timeout;
use uuid::Uuid;

use crate::faults::{PATIENT_MS, connect};
use crate::fleet::*;
use crate::servers::process::free_port;
use crate::servers::redis;

fn greedy_slot(key: &[u8]) -> Slot {
    let end = key.iter().rposition(|byte| *byte == b'}').unwrap_or(0);
    let start = key[..end].iter().rposition(|byte| *byte == b'{');
    Slot::for_key(start.map_or(key, |start| &key[start + 1..end]))
}

/// A script whose keys are in several slots becomes one that only says so.
fn forward(client: TcpStream, mut server: TcpStream) -> Option<()> {
    let (mut parser, mut client) = (::redis::Parser::new(), BufReader::new(client));
    loop {
        let command = parser.parse_value(&mut client).ok()?;
        let mut words: Vec<Vec<u8>> = ::redis::from_redis_value(command).ok()?;
        if words[0].starts_with(b"EVAL") {
            let count: usize = str::from_utf8(&words[2]).ok()?.parse().ok()?;
            if words[3..3 + count].iter().map(|key| greedy_slot(key)).collect::<HashSet<_>>().len()
                > 1
            {
                let refusal = "return redis.error_reply('CROSSSLOT Keys are in several slots')";
                words = ["EVAL", refusal, "0"].map(Vec::from).into();
            }
        }
        server.write_all(&::redis::Cmd::new().arg(words).get_packed_command()).ok()?;
    }
}

fn proxy(port: u16) -> String {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)) else { return };
            _ = client.set_nodelay(true).and(server.set_nodelay(true));
            let ends = (client.try_clone().unwrap(), server.try_clone().unwrap());
            spawn(move || forward(ends.0, ends.1));
            spawn(move || std::io::copy(&mut server, &mut client));
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_with_braces_have_their_reports() {
    let server = redis::server(&[]);
    let fleet = connect([&proxy(server.port); 3], PATIENT_MS).await;
    let builder = fleet.builder::<Uuid, u8>().expiry(HOUR).report_expirations(HOUR);
    let node = builder.build_shared(&fleet.stores[0]).await.unwrap();
    let shapes = ["", "}", "}}", "{", "}{", "{a}", "{a}}", "{a}{b}", "}{a}"];
    let key = |shape: &str| Uuid::from_slice(format!("{shape:k<16}").as_bytes()).unwrap();
    let keys = BTreeSet::from(shapes.map(key));
    node.set_many(keys.iter().map(|key| (*key, 1))).await.unwrap();
    for key in &keys {
        node.set_with(*key, 2, ms(1)).await.unwrap();
    }
    let reports = node.expirations().unwrap().take(keys.len()).collect::<BTreeSet<_>>();
    let reports = timeout(ms(15_000), reports).await.unwrap();
    assert_eq!(reports, keys.into_iter().map(|key| (key, 2)).collect());
}
