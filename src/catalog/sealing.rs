//! The stored form of a connection string: in hex, a nonce and then XChaCha20-Poly1305's output.

use chacha20poly1305::aead::{Aead, KeyInit};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use crate::error::{Result, failure};
use crate::pg::backend::server;

/// XChaCha's nonce, which is long enough to be drawn at random.
const NONCE_BYTES: usize = 24;

fn cipher(key: &str) -> Option<XChaCha20Poly1305> {
    XChaCha20Poly1305::new_from_slice(&hex::decode(key).ok()?).ok()
}

pub fn seal(plain: &str, key: &str) -> Result<String> {
    let nonce: [u8; NONCE_BYTES] = std::array::from_fn(|_| server::random() as u8);
    let encrypted = cipher(key)
        .and_then(|cipher| cipher.encrypt(&XNonce::from(nonce), plain.as_bytes()).ok())
        .ok_or_else(|| {
            failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "A key is 64 hexadecimal digits.",
                "the key for connection strings is invalid"
            )
        })?;
    Ok(hex::encode(nonce) + &hex::encode(encrypted))
}

/// `None` if it was sealed under another key, or has been changed since.
pub fn unseal(sealed: &str, key: &str) -> Option<String> {
    let sealed = hex::decode(sealed).ok()?;
    let (&nonce, encrypted) = sealed.split_first_chunk::<NONCE_BYTES>()?;
    String::from_utf8(cipher(key)?.decrypt(&XNonce::from(nonce), encrypted).ok()?).ok()
}
