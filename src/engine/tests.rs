use crate::Table;

/// The order that leaves such an excess is too rare for shuttle to find, so this sets it up.
#[tokio::test]
async fn a_writer_sheds_what_a_resize_left_over_the_budget() {
    let table = Table::builder().max_entries(6).build();
    for key in 0..6 {
        table.set(key, ()).await;
    }
    table.engine.budget.get().unwrap().set_max(4);
    table.set(6, ()).await;
    assert_eq!((table.len(), table.engine.audit()), (4, 0));
}
