//! One column's value, in the forms that replication sends.

/// One column of a row, as replication sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    /// No value was sent, as for a large value that an update left alone. An insert gives the
    /// column its default, and an update keeps what it holds.
    Unsent,
    /// SQL's NULL.
    Null,
    /// The type's text form, already in the database's encoding.
    Text(&'a [u8]),
    /// The type's binary form. Any text inside it is already in the database's encoding.
    Binary(&'a [u8]),
}
