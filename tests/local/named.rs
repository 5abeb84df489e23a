//! Tables by name.

use std::sync::Barrier;

use ebbcache::{Cache, ErrorKind, Table};

use crate::support::*;

#[test]
fn racing_builders_get_one_table() {
    let (cache, both_building) = (Cache::new(), Barrier::new(2));
    std::thread::scope(|scope| {
        for key in 0..2 {
            let (cache, both_building) = (&cache, &both_building);
            scope.spawn(move || {
                let table = cache.table_with("raced", |builder| {
                    cache.table::<u8, u8>("inner").unwrap();
                    both_building.wait();
                    builder.build()
                });
                futures::executor::block_on(table.unwrap().set(key, 0));
            });
        }
    });
    let lens: Vec<_> = cache.tables().into_iter().map(|table| (table.name, table.len)).collect();
    assert_eq!(lens, [("inner".into(), 0), ("raced".into(), 2)]);
}

#[test]
fn wrong_types_and_lost_settings_are_errors() {
    let cache = Cache::new();
    cache.table::<u8, u16>("ids").unwrap();
    let error = cache.find::<u8, String>("ids").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TypeMismatch);
    assert!(["`ids`", "u16", "String"].iter().all(|part| error.to_string().contains(part)));
    assert!(!error.to_string().contains("ebbcache::"), "{error}");
    let error = cache.table_with::<u8, u16, _>("ids", |builder| builder.build()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn a_loading_table_is_built_once_and_outlives_its_name() {
    let cache = Cache::new();
    let loading =
        cache.table_with("rows", |builder| builder.loader(Source::default()).build()).unwrap();
    loading.get(&1).await.unwrap();
    let plain = cache.table_with::<u32, usize, Table<_, _>>("rows", |_| unreachable!());
    assert_eq!(plain.unwrap_err().kind(), ErrorKind::TypeMismatch);

    let local = cache.table::<u32, usize>("rows").unwrap();
    let weak = loading.downgrade();
    drop(loading);
    assert!(cache.drop_table("rows") && !cache.drop_table("rows"));
    assert_eq!((local.get(&1).await, local.get(&2).await), (Some(1), None));
    assert_eq!(weak.upgrade().unwrap().get(&2).await.unwrap(), Some(2));
}
