//! Enums that SQL knows by words.

use serde::Serialize;

use super::to_json;

pub trait Choice: Copy + PartialEq + Serialize + 'static {
    const ALL: &[Self];

    fn word(self) -> String {
        to_json(&self).trim_matches('"').to_owned()
    }
}

macro_rules! choices {
    ($($(#[$about:meta])* $name:ident { $($(#[$note:meta])* $choice:ident),+ $(,)? })+) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($(#[$note])* $choice),+ }

        impl $crate::catalog::choice::Choice for $name {
            const ALL: &[Self] = &[$($name::$choice),+];
        }
    )+};
}
pub(super) use choices;
