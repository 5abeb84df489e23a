//! Trace files: one key a line, gzipped if the name ends in `.gz`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

/// The requests, with keys numbered from 0 in order of first use. Blank lines are skipped.
pub fn read(path: &Path) -> Result<Vec<u64>, String> {
    match requests(path) {
        Ok(requests) if requests.is_empty() => Err(format!("{} has no keys", path.display())),
        result => result.map_err(|error| format!("cannot read {}: {error}", path.display())),
    }
}

fn requests(path: &Path) -> io::Result<Vec<u64>> {
    let mut file: Box<dyn Read> = Box::new(File::open(path)?);
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
        file = Box::new(MultiGzDecoder::new(file));
    }
    let (mut numbers, mut requests) = (HashMap::new(), Vec::new());
    for line in BufReader::new(file).split(b'\n') {
        let key = line?.trim_ascii().to_vec();
        if !key.is_empty() {
            let next = numbers.len() as u64;
            requests.push(*numbers.entry(key).or_insert(next));
        }
    }
    Ok(requests)
}
