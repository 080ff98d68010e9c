//! An object's own properties and elements, and the name of its constructor.

use tospace_heap::HeapError;
use tospace_target::Address;

use super::{ELEMENTS, Objects, PROPERTIES_FIELD, Ref, smi};
use crate::layout::Kind;

/// The fields of a map.
const BIT_FIELD_2: u64 = 15;
const BIT_FIELD_3: u64 = 16;
const PROTOTYPE: u64 = 24;
const CONSTRUCTOR_OR_BACK_POINTER: u64 = 32;
const DESCRIPTORS: u64 = 40;
const NEW_TARGET_IS_BASE: u8 = 1;
const IS_PROTOTYPE_MAP: u32 = 1 << 20;
const IS_DICTIONARY_MAP: u32 = 1 << 21;
/// V8 allows fewer transitions from an initial map, and no program has a longer prototype chain.
const LONGEST_CHAIN: usize = 4096;
/// A hash table starts with its counts of elements and of deleted ones, and its capacity.
const HASH_TABLE_CAPACITY: u64 = ELEMENTS + 16;
/// More than V8 lets a table have.
const MOST_ENTRIES: u64 = 1 << 27;

pub const TO_STRING_TAG: &str = "Symbol(Symbol.toStringTag)";

/// Where the objects of a map keep a property.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// At an offset in the object.
    InObject(u64),
    /// At an offset in its property array.
    OutOfObject(u64),
    /// In this slot of the map's descriptors, for all of them.
    Shared(Address),
}

pub struct Property {
    pub name: String,
    pub slot: Address,
}

impl<'a> Objects<'a> {
    /// The properties that an object's map describes. One in dictionary mode has none.
    pub fn descriptors(&self, object: Ref) -> Result<Vec<(String, Location)>, HeapError> {
        let count = u64::from(self.memory.u32(object.map + BIT_FIELD_3)? >> 10 & 0x3ff);
        if count == 0 {
            return Ok(Vec::new());
        }
        let start =
            self.memory.pointer(object.map + DESCRIPTORS)? - 1 + self.layout.binary.constants.fields.descriptors_start;
        let in_object = object.bits.instance_size().saturating_sub(object.bits.properties_start()) / 8;
        let describe = |(index, &[key, details, _]): (u64, &[u64; 3])| {
            let details = smi(details).unwrap_or(0) as u64;
            let location = match details >> 19 & 0x3ff {
                _ if details & 32 != 0 => Location::Shared(start + 24 * index + 16),
                field if field < in_object => Location::InObject(object.bits.properties_start() + 8 * field),
                field => Location::OutOfObject(ELEMENTS + 8 * (field - in_object)),
            };
            Ok((self.key(key)?.ok_or_else(|| object.damaged("has a property with no name"))?, location))
        };
        (0..).zip(self.memory.words(start, 3 * count as usize)?.as_chunks().0).map(describe).collect()
    }

    /// The address and the words of a hash table's entries, which follow its prefix.
    pub fn hash_table(&self, table: Ref, prefix: u64, entry_words: u64) -> Result<(Address, Vec<u64>), HeapError> {
        let (capacity, length) = (self.count(table.address + HASH_TABLE_CAPACITY)?, self.count(table.address + 8)?);
        if capacity > MOST_ENTRIES || 3 + prefix + capacity * entry_words > length {
            return Err(table.damaged("has more entries than room"));
        }
        let start = table.address + HASH_TABLE_CAPACITY + 8 + 8 * prefix;
        // A damaged length must not cost gigabytes.
        self.memory.u8(table.address + ELEMENTS + 8 * length - 1)?;
        Ok((start, self.memory.words(start, (capacity * entry_words) as usize)?))
    }

    /// In the order in which they were added.
    pub fn properties(&self, object: Ref) -> Result<Vec<Property>, HeapError> {
        let store = self.get(self.memory.u64(object.address + PROPERTIES_FIELD)?)?;
        if self.is_dictionary(object)? {
            return store.map_or(Ok(Vec::new()), |dictionary| self.dictionary(dictionary));
        }
        let place = |(name, location)| match (location, store) {
            (Location::InObject(offset), _) => Ok(Property { name, slot: object.address + offset }),
            (Location::Shared(slot), _) => Ok(Property { name, slot }),
            (Location::OutOfObject(offset), Some(array)) => Ok(Property { name, slot: array.address + offset }),
            (Location::OutOfObject(_), None) => Err(object.damaged("lacks its array of properties")),
        };
        self.descriptors(object)?.into_iter().map(place).collect()
    }

    fn dictionary(&self, dictionary: Ref) -> Result<Vec<Property>, HeapError> {
        // The order of enumeration is above the low byte of an entry's details.
        let mut found: Vec<(i64, Property)> = Vec::new();
        let mut add = |key, details, slot| {
            found.extend(self.key(key)?.map(|name| (smi(details).unwrap_or(0) >> 8, Property { name, slot })));
            Ok::<_, HeapError>(())
        };
        match dictionary.kind() {
            Kind::NameDictionary => {
                let (start, words) = self.hash_table(dictionary, 3, 3)?;
                (0..)
                    .zip(words.as_chunks().0)
                    .try_for_each(|(index, &[key, _, details])| add(key, details, start + 24 * index + 8))?;
            }
            Kind::GlobalDictionary => {
                for word in self.hash_table(dictionary, 2, 1)?.1 {
                    if let Some(cell) = self.get(word)?.filter(|cell| cell.kind() == Kind::PropertyCell) {
                        add(
                            self.memory.u64(cell.address + 8)?,
                            self.memory.u64(cell.address + 16)?,
                            cell.address + 24,
                        )?;
                    }
                }
            }
            _ => {}
        }
        found.sort_by_key(|(order, _)| *order);
        Ok(found.into_iter().map(|(_, property)| property).collect())
    }

    pub fn is_dictionary(&self, object: Ref) -> Result<bool, HeapError> {
        Ok(self.memory.u32(object.map + BIT_FIELD_3)? & IS_DICTIONARY_MAP != 0)
    }

    pub fn is_prototype(&self, object: Ref) -> Result<bool, HeapError> {
        Ok(self.memory.u32(object.map + BIT_FIELD_3)? & IS_PROTOTYPE_MAP != 0)
    }

    pub fn prototype(&self, object: Ref) -> Result<Option<Ref<'a>>, HeapError> {
        Ok(self.get(self.memory.u64(object.map + PROTOTYPE)?)?.filter(|prototype| prototype.kind().is_receiver()))
    }

    /// The name of the function that made an object, where its map can tell. It cannot for a subclass, nor for a literal.
    pub fn constructor_in_map(&self, object: Ref) -> Result<Option<String>, HeapError> {
        if self.memory.u8(object.map + BIT_FIELD_2)? & NEW_TARGET_IS_BASE == 0 || self.is_prototype(object)? {
            return Ok(None);
        }
        let mut map = object.map;
        for _ in 0..LONGEST_CHAIN {
            match self.get(self.memory.u64(map + CONSTRUCTOR_OR_BACK_POINTER)?)? {
                Some(earlier) if earlier.kind() == Kind::Map => map = earlier.address,
                constructor => return self.telling_name(constructor),
            }
        }
        Err(object.damaged("has a map whose back pointers do not end"))
    }

    fn telling_name(&self, constructor: Option<Ref>) -> Result<Option<String>, HeapError> {
        let Some(function) = constructor.filter(|it| it.kind() == Kind::Function) else { return Ok(None) };
        Ok(self.function_name(self.shared(function)?)?.filter(|name| name != "Object"))
    }

    /// An object's own `Symbol.toStringTag`, or with `inherited` also the name of its own `constructor`.
    pub fn own_class_name(&self, object: Ref, inherited: bool) -> Result<Option<String>, HeapError> {
        let properties = self.properties(object)?;
        let slot = |name| properties.iter().find(|property| property.name == name).map(|property| property.slot);
        match (slot(TO_STRING_TAG).map(|tag| self.name_in(tag)).transpose()?.flatten(), slot("constructor")) {
            (None, Some(constructor)) if inherited => self.telling_name(self.get(self.memory.u64(constructor)?)?),
            (tag, _) => Ok(tag),
        }
    }

    /// What the objects that inherit from a prototype are called, as in V8's own snapshots.
    pub fn inherited_class_name(&self, prototype: Ref<'a>) -> Result<Option<String>, HeapError> {
        let mut next = Some(prototype);
        for _ in 0..LONGEST_CHAIN {
            let Some(prototype) = next else { break };
            if let Some(name) = self.own_class_name(prototype, true)? {
                return Ok(Some(name));
            }
            next = self.prototype(prototype)?;
        }
        Ok(None)
    }
}
