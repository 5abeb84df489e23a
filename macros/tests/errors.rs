//! What each misuse is told. `TRYBUILD=overwrite` writes the expected output anew.

#[test]
fn each_misuse_is_told_what_to_write() {
    trybuild::TestCases::new().compile_fail("tests/errors/*.rs");
}
