//! Reads an [`At`] in one pass. With `serde(flatten)` the whole answer would first be copied into a tree.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, StringDeserializer};
use serde::de::{DeserializeSeed, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{At, CaptureInfo};

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(PhantomData))
    }
}

struct Members<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Members<T> {
    type Value = At<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an answer with `gc` and `pausedMs`")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<At<T>, A::Error> {
        let mut sieve = Sieve { map, gc: None, stamp: None, paused_ms: None, capture: None };
        Ok(At {
            answer: T::deserialize(MapAccessDeserializer::new(&mut sieve))?,
            gc: sieve.stamp.or(sieve.gc).ok_or_else(|| Error::missing_field("gc"))?,
            paused_ms: sieve.paused_ms.ok_or_else(|| Error::missing_field("pausedMs"))?,
            capture: sieve.capture,
        })
    }
}

/// Keeps the members of the moment, and passes on those of the answer.
struct Sieve<A> {
    map: A,
    gc: Option<u64>,
    stamp: Option<u64>,
    paused_ms: Option<f64>,
    capture: Option<CaptureInfo>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Sieve<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        while let Some(key) = self.map.next_key::<String>()? {
            match &*key {
                "gc" => self.gc = Some(self.map.next_value()?),
                "stamp" => self.stamp = self.map.next_value()?,
                "pausedMs" => self.paused_ms = Some(self.map.next_value()?),
                "capture" => self.capture = self.map.next_value()?,
                _ => return seed.deserialize(StringDeserializer::new(key)).map(Some),
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Address, At, Found};

    #[test]
    fn the_moment_may_stand_anywhere_among_the_members() {
        let text =
            r#"{"gc": 3, "addresses": ["0x10"], "later": {"gc": 9}, "complete": true, "gaps": [], "pausedMs": 1.5}"#;
        let found: At<Found> = serde_json::from_str(text).unwrap();
        assert_eq!((found.gc, found.paused_ms, &found.addresses[..]), (3, 1.5, &[Address(16)][..]));
        assert!(serde_json::from_str::<At<Found>>(&text.replace("\"gc\": 3,", "")).is_err());
    }
}
