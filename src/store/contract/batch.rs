//! The one list of operations, each with the type of its output.
//!
//! Tables and back ends see only those types. `Request` and `Response` are for the way between
//! them, where operations of all kinds share a queue.
//!
//! A back end matches on a `Batch`, which has a variant for each operation, and can answer it only
//! with that type. So a new operation does not compile until every back end has it.

use std::ops::Deref;
use std::sync::Arc;

use super::fault::Reply;
use super::operations::{
    Add, Announce, Checkout, Clear, Conclude, Create, Cursor, Delete, Expire, Fill, Hold,
    Increment, List, Purge, Read, Set, Settle, Swap,
};
use super::replies::{KeyPage, Lookup, ReportPage, Stored};
use super::space::{EntryId, Space};

/// A request of more bytes goes to a server alone, so that it holds up no other.
const LARGE_BYTES: usize = 1 << 20;
/// What a step of a purge counts for, which limits how many share a round trip.
const PURGE_BYTES: usize = 8 << 10;

pub(crate) trait Operation: Into<Request> + Send + Sync + 'static {
    type Output: Send;

    fn respond(output: Self::Output) -> Response;

    /// `None` if it is another operation's response.
    fn output_of(response: Response) -> Option<Self::Output>;
}

macro_rules! operations {
    ($($name:ident -> $output:ty,)+) => {
        /// The requests of one round trip. They may be for several tables, of which all or none are
        /// indexed. No key has two changes.
        pub(crate) enum Batch<'a> {
            $($name(Requests<'a, $name>),)+
        }

        pub(crate) enum Request {
            $($name($name),)+
        }

        #[derive(Clone)]
        pub(crate) enum Response {
            $($name($output),)+
        }

        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($name,)+
        }

        impl Kind {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)+];
        }

        impl Request {
            pub(crate) fn kind(&self) -> Kind {
                match self {
                    $(Self::$name(_) => Kind::$name,)+
                }
            }
        }

        impl<'a> Batch<'a> {
            /// The requests are all of this kind.
            pub(crate) fn of(kind: Kind, requests: impl Iterator<Item = &'a Request>) -> Self {
                match kind {
                    $(Kind::$name => {
                        let typed = requests.filter_map(|request| {
                            let Request::$name(operation) = request else { return None };
                            Some(operation)
                        });
                        Self::$name(Requests(typed.collect()))
                    })+
                }
            }
        }

        $(
            impl From<$name> for Request {
                fn from(operation: $name) -> Self {
                    Self::$name(operation)
                }
            }

            impl Operation for $name {
                type Output = $output;

                fn respond(output: $output) -> Response {
                    Response::$name(output)
                }

                fn output_of(response: Response) -> Option<$output> {
                    let Response::$name(output) = response else { return None };
                    Some(output)
                }
            }
        )+
    };
}

operations! {
    Read -> Lookup,
    Fill -> bool,
    Hold -> (),
    Set -> (),
    Add -> bool,
    Create -> bool,
    Swap -> bool,
    Increment -> Option<Stored>,
    Expire -> bool,
    Delete -> bool,
    Clear -> Option<Cursor>,
    Purge -> Option<Cursor>,
    Conclude -> bool,
    Announce -> (),
    List -> KeyPage,
    Checkout -> ReportPage,
    Settle -> (),
}

/// The operations of a batch. Only they can make its `Answers`, and only from their own outputs.
pub(crate) struct Requests<'a, O>(Vec<&'a O>);

/// One for each request of a batch, in order.
pub(crate) struct Answers(Vec<Reply<Response>>);

impl<O: Operation> Requests<'_, O> {
    pub(crate) fn answer(&self, outputs: impl IntoIterator<Item = O::Output>) -> Answers {
        self.answer_or_fail(outputs.into_iter().map(Ok))
    }

    /// For requests that all have the same output.
    pub(crate) fn answer_each(&self, output: O::Output) -> Answers {
        Answers(vec![Ok(O::respond(output)); self.0.len()])
    }

    /// A list, since an iterator with a closure in it would keep a future from being `Send`.
    pub(crate) fn map<'s, T>(&'s self, start: impl FnMut(&'s O) -> T) -> Vec<T> {
        self.0.iter().map(|operation| &**operation).map(start).collect()
    }

    /// For requests that can fail one by one.
    pub(crate) fn answer_or_fail(
        &self,
        replies: impl IntoIterator<Item = Reply<O::Output>>,
    ) -> Answers {
        Answers(replies.into_iter().map(|reply| reply.map(O::respond)).collect())
    }
}

impl<'a, O> Deref for Requests<'a, O> {
    type Target = [&'a O];

    fn deref(&self) -> &[&'a O] {
        &self.0
    }
}

impl Answers {
    pub(crate) fn into_replies(self) -> Vec<Reply<Response>> {
        self.0
    }
}

/// What a request is about.
enum Scope<'a> {
    Entry(&'a EntryId),
    Table(&'a Arc<Space>),
}

impl Request {
    fn scope(&self) -> Scope<'_> {
        match self {
            Self::Read(Read { entry, .. })
            | Self::Fill(Fill { entry, .. })
            | Self::Hold(Hold { entry, .. })
            | Self::Expire(Expire { entry, .. })
            | Self::Delete(Delete { entry, .. })
            | Self::Settle(Settle { entry, .. }) => Scope::Entry(entry),
            Self::Set(Set(put))
            | Self::Add(Add(put))
            | Self::Create(Create(put))
            | Self::Swap(Swap { put, .. })
            | Self::Increment(Increment { put, .. }) => Scope::Entry(&put.entry),
            Self::Clear(Clear { space, .. })
            | Self::Purge(Purge { space, .. })
            | Self::Conclude(Conclude { space, .. })
            | Self::Announce(Announce { space, .. })
            | Self::List(List { space, .. })
            | Self::Checkout(Checkout { space, .. }) => Scope::Table(space),
        }
    }

    pub(crate) fn space(&self) -> &Arc<Space> {
        match self.scope() {
            Scope::Entry(entry) => &entry.space,
            Scope::Table(space) => space,
        }
    }

    pub(crate) fn entry(&self) -> Option<&EntryId> {
        match self.scope() {
            Scope::Entry(entry) => Some(entry),
            Scope::Table(_) => None,
        }
    }

    /// About how much it sends and gets back.
    pub(crate) fn bytes(&self) -> usize {
        let rest = match self {
            Self::Read(read) => read.expected_bytes,
            Self::Fill(fill) => fill.value.bytes.len(),
            Self::Set(Set(put))
            | Self::Add(Add(put))
            | Self::Create(Create(put))
            | Self::Swap(Swap { put, .. })
            | Self::Increment(Increment { put, .. }) => put.value.bytes.len() + put.notice.len(),
            Self::Expire(Expire { notice, .. })
            | Self::Delete(Delete { notice, .. })
            | Self::Conclude(Conclude { notice, .. })
            | Self::Announce(Announce { notice, .. }) => notice.len(),
            Self::Purge(_) => PURGE_BYTES,
            Self::Hold(_)
            | Self::Clear(_)
            | Self::List(_)
            | Self::Checkout(_)
            | Self::Settle(_) => 0,
        };
        self.entry().map_or(0, |entry| entry.key.len()) + rest
    }

    pub(crate) fn is_large(&self) -> bool {
        self.bytes() > LARGE_BYTES
    }
}
