//! Redis, alone and as a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ebbcache::{ErrorKind, Store};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::faults::{self, connect};
use crate::fleet::*;
use crate::servers::redis::{cluster, run, server, url};

#[tokio::test(flavor = "multi_thread")]
async fn it_rides_out_faults() {
    let mut server = server(&[]);
    faults::ride_out(&url(&server), &mut server).await;
}

/// Forwards to `port`. While `is_cut`, it swallows what the server tells its subscribers.
async fn proxy(port: u16, is_cut: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let forward = move |client: TcpStream, is_cut: Arc<AtomicBool>| async move {
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_server, mut to_server) =
            TcpStream::connect(("127.0.0.1", port)).await?.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
        let (mut buffer, mut is_feed) = ([0; 4_096], false);
        while let read @ 1.. = from_server.read(&mut buffer).await? {
            if !(is_feed && is_cut.load(SeqCst)) {
                to_client.write_all(&buffer[..read]).await?;
            }
            is_feed |= String::from_utf8_lossy(&buffer[..read]).contains("message");
        }
        std::io::Result::Ok(())
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(forward(client, is_cut.clone()));
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_that_is_closed_or_goes_silent_is_distrusted() {
    let (server, is_cut) = (server(&[]), Arc::new(AtomicBool::new(false)));
    let (direct, proxied) = (url(&server), proxy(server.port, is_cut.clone()).await);
    let fleet = connect([&direct, &proxied, &direct], 1_000).await;
    let cut = async || {
        is_cut.store(true, SeqCst);
        // A new subscription would otherwise hear its first heartbeat.
        run::<()>(&server, "ACL SETUSER default -subscribe");
    };
    let restore = async || {
        is_cut.store(false, SeqCst);
        run::<()>(&server, "ACL SETUSER default +subscribe");
    };
    faults::only_the_feed_is_cut(&fleet, cut, restore).await;
    let close = async || {
        run::<()>(&server, "ACL SETUSER default -subscribe");
        run::<()>(&server, "CLIENT KILL TYPE pubsub");
    };
    faults::only_the_feed_is_cut(&fleet, close, restore).await;
}

#[tokio::test]
async fn a_reader_notices_a_stalled_feed_task_by_itself() {
    let server = server(&[]);
    let (url, (send, sent), (resume, stalled)) =
        (url(&server), std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
    let thread = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let node: Node = Fleet::new(vec![Store::connect(&url).await.unwrap()]).table(0).await;
            node.set(1, 1).await.unwrap();
            send.send(node).unwrap();
        });
        stalled.recv()
    });
    let node = sent.recv().unwrap();
    assert_eq!(node.get(&1).await.unwrap(), Some(1));
    tokio::time::sleep(ms(3_000)).await;
    assert!(node.get(&1).await.is_err());
    drop(resume);
    thread.join().unwrap().unwrap_err();
    let error = node.get(&1).await.unwrap_err();
    assert!(error.kind() == ErrorKind::NoRuntime && error.to_string().contains("connected"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_server_refuses_sets_and_keeps_no_old_value() {
    let server = server(&[]);
    let fleet = connect([&url(&server); 3], 1_000).await;
    let (a, b) = fleet.pair().await;
    for key in 1..=2 {
        a.set(key, 1).await.unwrap();
    }
    copy(&b, 1).await;
    run::<()>(&server, "CONFIG SET maxmemory 1");
    assert!(a.set(1, 2).await.unwrap_err().to_string().contains("memory"));
    eventually(async || b.get(&1).await.unwrap().is_none()).await;
    assert_eq!(a.get_or_load(&3, || async { Ok(3) }).await.unwrap(), 3);
    assert!(a.expire(&2, HOUR).await.unwrap() && a.delete(&2).await.unwrap());
    run::<()>(&server, "CONFIG SET maxmemory 0");
    a.set(1, 4).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn foreign_data_is_a_miss_that_a_load_or_a_write_repairs() {
    let server = server(&[]);
    let fleet = connect([&url(&server); 3], 1_000).await;
    let node = fleet.loading(0, &Source::new(true)).await;
    let lookalike = format!("SET KEY e1{}", "z".repeat(60));
    for command in ["SET KEY garbage", "LPUSH KEY item", &lookalike] {
        for key in [1, 2] {
            node.delete(&key).await.unwrap();
            run::<()>(&server, &command.replace("KEY", &format!("ebbcache:rows/{key}")));
            assert_eq!(fleet.stored(key).await, None);
        }
        assert_eq!(node.get(&1).await.unwrap(), Some(1));
        node.set(2, 2).await.unwrap();
        assert_eq!((fleet.stored(1).await, fleet.stored(2).await), (Some(1), Some(2)), "{command}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_moves_under_a_load_and_a_primary_restarts() {
    let (mut nodes, url) = cluster();
    let (fleet, source) = (connect([&url; 3], 2_000).await, Source::new(false));
    let (a, b) = (fleet.loading(0, &source).await, fleet.node(1).await);
    let slot: u16 = run(&nodes[0], "CLUSTER KEYSLOT ebbcache:rows/1");
    let owner = usize::from(slot > 5_000) + usize::from(slot > 11_000);
    let (from, to) = (&nodes[owner], &nodes[(owner + 1) % 3]);
    let [from_id, to_id] = [from, to].map(|node| run::<String>(node, "CLUSTER MYID"));
    let (loaded, ()) = tokio::join!(a.get(&1), async {
        source.called(1).await;
        run::<()>(to, &format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        run::<()>(from, &format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
        run::<()>(from, &format!("MIGRATE 127.0.0.1 {} ebbcache:rows/1 0 5000", to.port));
        source.is_open.send_replace(true);
    });
    assert_eq!((loaded.unwrap(), copy(&b, 1).await), (Some(1), Some(1)));
    [to, from].iter().for_each(|node| run(node, &format!("CLUSTER SETSLOT {slot} NODE {to_id}")));
    a.set(1, 2).await.unwrap();
    eventually(async || b.get(&1).await.unwrap() == Some(2)).await;
    assert_eq!(run::<u8>(to, &format!("CLUSTER COUNTKEYSINSLOT {slot}")), 1);

    nodes[(owner + 1) % 3].restart();
    eventually(async || a.set(1, 3).await.is_ok()).await;
    faults::trusts_its_feed(&b).await;
    eventually(async || b.get(&1).await.ok() == Some(Some(3))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prefix_keeps_to_its_own_keys_and_channels() {
    let server = server(&[]);
    run::<()>(&server, "ACL SETUSER app on >secret ~shop:live:* resetchannels &shop:live:* +@all");
    let own = Store::builder(&url(&server).replace("://", "://app:secret@")).prefix("shop:live");
    let (store, other) = (own.connect().await.unwrap(), Store::connect(&url(&server)).await);
    let fleet = Fleet::new(vec![store.clone(), other.unwrap(), store]);
    let (a, elsewhere) = fleet.pair().await;
    a.get_or_load(&1, || async { Ok(1) }).await.unwrap();
    assert!(a.expire(&1, HOUR).await.unwrap());
    assert_eq!((fleet.stored(1).await, elsewhere.get(&1).await.unwrap()), (Some(1), None));
    a.clear().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_only_loads_notices_a_demoted_primary() {
    let (primary, demoted) = (server(&[]), server(&[]));
    let node = connect([&url(&demoted); 3], 1_000).await.loading(0, &Source::new(true)).await;
    run::<()>(&demoted, &format!("REPLICAOF 127.0.0.1 {}", primary.port));
    assert_eq!((node.get(&1).await.unwrap(), node.local().stats().store_errors), (Some(1), 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_no_feed_stores_no_page_that_it_made_from_an_old_copy() {
    let server = server(&[]);
    let fleet = connect([&url(&server); 3], faults::PATIENT_MS).await;
    let of_pages = Fleet { name: "pages".into(), ..fleet.clone() };
    let (rows, pages) = (fleet.tagged(0).await, of_pages.tagged(0).await);
    run::<()>(&server, "ACL SETUSER default -subscribe");
    run::<()>(&server, "CLIENT KILL TYPE pubsub");
    eventually(async || fleet.stores[0].health().is_err()).await;

    rows.set(1, 17).await.unwrap();
    fleet.stores[1].invalidate_tag("7").await.unwrap();
    assert_eq!(pages.get_or_init(&1, || rows.get_or_init(&1, || async { 27 })).await, 27);
    assert_eq!(of_pages.stored(1).await, Some(27));
}
