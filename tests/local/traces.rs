//! The trace files that the `replay` example and the hit-ratio benchmark read.

#[path = "../../examples/replay/trace.rs"]
mod trace;

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

#[test]
fn any_text_is_a_key_and_blank_lines_and_crlf_are_not() {
    let (folder, text) = (tempfile::tempdir().unwrap(), b"a b\r\n\r\n\xFF\n\na b");
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(text).unwrap();
    for (name, bytes) in [("keys.txt", text.to_vec()), ("keys.GZ", packed.finish().unwrap())] {
        let path = folder.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(trace::read(&path), Ok(vec![0, 1, 0]));
    }
}

#[test]
fn a_missing_or_empty_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("keys.txt");
    let error = trace::read(&path).unwrap_err();
    assert!(error.contains("cannot read") && error.contains("keys.txt"), "{error}");
    std::fs::write(&path, "\n").unwrap();
    assert!(trace::read(&path).unwrap_err().ends_with("keys.txt has no keys"));
}
