//! The rows of `COPY … TO STDOUT`. The provider sends each in a message of its own.

use super::Malformed;
use super::reader::Reader;
use crate::cell::Cell;

const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

/// Reads the rows of one `COPY`, or of several with the same columns.
pub struct RowParser {
    binary: bool,
    width: usize,
    unescaped: Vec<u8>,
}

impl RowParser {
    pub fn new(binary: bool, width: usize) -> Self {
        RowParser {
            binary,
            width,
            unescaped: Vec::new(),
        }
    }

    /// Hands each value to `each` with its position. Returns false for a message that holds no row.
    pub fn parse(
        &mut self,
        message: &[u8],
        each: impl FnMut(usize, Cell),
    ) -> Result<bool, Malformed> {
        if self.binary {
            self.binary_row(message, each)
        } else {
            self.text_row(message, each).map(|()| true)
        }
    }

    fn binary_row(
        &self,
        message: &[u8],
        mut each: impl FnMut(usize, Cell),
    ) -> Result<bool, Malformed> {
        let mut reader = Reader(message);
        // No row starts like the header: it would have more columns than a table can.
        if let Some(rest) = message.strip_prefix(SIGNATURE) {
            reader = Reader(rest);
            if reader.u32()? != 0 {
                return Err(Malformed::Invalid(
                    "the copy's header has flags that we do not know",
                ));
            }
            reader.counted()?;
            if reader.0.is_empty() {
                return Ok(false);
            }
        }
        match reader.u16()? {
            u16::MAX => return reader.finish().map(|()| false),
            width if usize::from(width) != self.width => return Err(WRONG_WIDTH),
            _ => {}
        }
        for position in 0..self.width {
            match reader.u32()? {
                u32::MAX => each(position, Cell::Null),
                length => each(position, Cell::Binary(reader.bytes(length as usize)?)),
            }
        }
        reader.finish().map(|()| true)
    }

    /// Splitting bytes is safe in every server encoding, since none uses ASCII bytes inside other
    /// characters.
    fn text_row(
        &mut self,
        message: &[u8],
        mut each: impl FnMut(usize, Cell),
    ) -> Result<(), Malformed> {
        let line = message.strip_suffix(b"\n").ok_or(Malformed::Truncated)?;
        if self.width == 0 && line.is_empty() {
            return Ok(());
        }
        let mut fields = line.split(|&byte| byte == b'\t');
        for position in 0..self.width {
            match fields.next().ok_or(WRONG_WIDTH)? {
                b"\\N" => each(position, Cell::Null),
                field if field.contains(&b'\\') => {
                    each(position, Cell::Text(self.unescape(field)?))
                }
                field => each(position, Cell::Text(field)),
            }
        }
        fields.next().map_or(Ok(()), |_| Err(WRONG_WIDTH))
    }

    fn unescape(&mut self, field: &[u8]) -> Result<&[u8], Malformed> {
        self.unescaped.clear();
        self.unescaped.reserve_exact(field.len());
        let mut bytes = field.iter().copied();
        while let Some(byte) = bytes.next() {
            self.unescaped.push(match byte {
                b'\\' => match bytes.next().ok_or(Malformed::Truncated)? {
                    b'b' => 0x08,
                    b't' => b'\t',
                    b'n' => b'\n',
                    b'v' => 0x0B,
                    b'f' => 0x0C,
                    b'r' => b'\r',
                    b'\\' => b'\\',
                    tag => {
                        return Err(Malformed::UnknownTag {
                            what: "escape",
                            tag,
                        });
                    }
                },
                plain => plain,
            });
        }
        Ok(&self.unescaped)
    }
}

const WRONG_WIDTH: Malformed = Malformed::Invalid("a copied row has the wrong number of columns");
