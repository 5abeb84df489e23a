//! What a store tells every node of a write.
//! `docs/contributing/stored-format.md` describes the bytes.

use super::token::Token;

const VERSION: u8 = 1;
/// It stands where other notices say whether they have a key.
const LINKS: u8 = 2;
/// A release with no linked tables takes their notice for a key of this table, and so ignores it.
const NO_TABLE: &[u8] = b"\0";

pub(crate) struct Notice<'a> {
    /// At most 255 bytes, and empty for every table.
    pub(crate) table: &'a str,
    /// A node ignores the notices that carry its own token.
    pub(crate) origin: Token,
    pub(crate) subject: Subject<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Key(&'a [u8]),
    Tag(&'a str),
    WholeTable,
    /// Announcements, which name their own tables and origins.
    Links(&'a [u8]),
}

impl<'a> Notice<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let origin = &self.origin.to_be_bytes()[..];
        let table = self.table.as_bytes();
        let length = table.len() as u8;
        match self.subject {
            Subject::Key(key) => [&[VERSION, 1, length], origin, table, key].concat(),
            // In the header it names no table. The name comes with the tag, in the key's place.
            Subject::Tag(tag) => {
                [&[VERSION, 1, 0], origin, &[length], table, tag.as_bytes()].concat()
            }
            Subject::Links(body) => [&[VERSION, LINKS, 1], origin, NO_TABLE, body].concat(),
            // No release reads this, so each node drops all its copies.
            Subject::WholeTable if table.is_empty() => vec![0],
            Subject::WholeTable => [&[VERSION, 0, length], origin, table].concat(),
        }
    }

    /// A notice that does not decode could be about any key of any table.
    pub(crate) fn decode(bytes: &'a [u8]) -> Self {
        Self::parse(bytes).unwrap_or(Self { table: "", origin: 0, subject: Subject::WholeTable })
    }

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[VERSION, has_key, length], rest) = bytes.split_first_chunk()? else {
            return None;
        };
        let (origin, rest) = rest.split_first_chunk()?;
        let origin = Token::from_be_bytes(*origin);
        if length == 0 {
            let (&length, rest) = rest.split_first()?;
            let (table, tag) = str::from_utf8(rest).ok()?.split_at_checked(length.into())?;
            return Some(Self { table, origin, subject: Subject::Tag(tag) });
        }
        let (table, key) = rest.split_at_checked(length.into())?;
        let subject = match has_key {
            0 => Subject::WholeTable,
            LINKS => Subject::Links(key),
            _ => Subject::Key(key),
        };
        Some(Self { table: str::from_utf8(table).ok()?, origin, subject })
    }
}
