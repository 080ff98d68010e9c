//! The maps in which a compiler records where a frame's references are.

use tospace_protocol::Address;

use super::Location;
use super::code::table;
use crate::Result;
use crate::layout::WORD;
use crate::vm::stream::Stream;
use crate::vm::{Vm, gather, pointer_in, uint_in};

/// An entry is a location over some bits of kind. Saved registers and derived pointers have a second location.
struct Format {
    kind_bits: u32,
    wide: u32,
    narrow: u32,
    saved: u32,
    derived: u32,
    /// The number of the first stack slot. Registers come before it.
    first_slot: u32,
}

impl Format {
    /// It has changed within JDK 11. The JDKs that do not export it all have the same.
    fn of(vm: &Vm) -> Result<Self> {
        let constant = |name, usual| vm.constant(name).unwrap_or(usual);
        let registers = vm.constant("ConcreteRegisterImpl::number_of_registers")?;
        // Later JDKs have an address here.
        let exported = vm.static_pointer("VMRegImpl::stack0").ok().and_then(|slot| u16::try_from(slot.0).ok());
        Ok(Self {
            kind_bits: constant("OopMapValue::type_bits", 2) % 16,
            wide: constant("OopMapValue::oop_value", 0),
            narrow: constant("OopMapValue::narrowoop_value", 1),
            saved: constant("OopMapValue::callee_saved_value", 2),
            derived: constant("OopMapValue::derived_oop_value", 3),
            first_slot: exported.map_or(registers.next_multiple_of(8), u32::from),
        })
    }

    fn parse(&self, mut stream: Stream, count: usize) -> Option<Vec<Location>> {
        let mut locations = Vec::new();
        for _ in 0..count {
            let entry = stream.unsigned()? & 0xffff;
            let (number, kind) = (entry >> self.kind_bits, entry & ((1 << self.kind_bits) - 1));
            let (offset, is_narrow) =
                (number.checked_sub(self.first_slot).map(|slot| 4 * u64::from(slot)), kind == self.narrow);
            match offset {
                Some(offset) if kind == self.saved => {
                    locations.push(Location::Saved { offset, number: stream.unsigned()? })
                }
                _ if kind == self.saved || kind == self.derived => drop(stream.unsigned()?),
                _ if kind != self.wide && !is_narrow => {}
                Some(offset) => locations.push(Location::Stack { offset, is_narrow }),
                None => locations.push(Location::Register { number, is_narrow }),
            }
        }
        Some(locations)
    }
}

/// The references that a set of maps lists for an offset in its code, if it has a map for it.
pub fn references(vm: &Vm, set: Address, offset: u64) -> Result<Option<Vec<Location>>> {
    if set.is_null() {
        return Ok(None);
    }
    let find = if vm.has("ImmutableOopMapSet::_count") { packed_map } else { listed_map };
    let Some((entries, count)) = find(vm, set, offset)? else { return Ok(None) };
    let count = count.min(1 << 14) as usize;
    let bytes = vm.memory().bytes_up_to(entries, 6 * count);
    Ok(Format::of(vm)?.parse(Stream::new(&bytes, vm.release.stream_bias), count))
}

/// A map's entries and their number. The maps follow a pair of offsets for each.
fn packed_map(vm: &Vm, set: Address, offset: u64) -> Result<Option<(Address, u32)>> {
    let (count, header) = (vm.int(set, "ImmutableOopMapSet::_count")?, vm.size_of("ImmutableOopMapSet")?);
    let pairs = table(vm, set + header, WORD * u64::from(count))?;
    let Some(pair) = pairs.chunks_exact(8).find(|pair| uint_in(pair, 0, 4) == offset) else { return Ok(None) };
    let map = set + header + pairs.len() as u64 + uint_in(pair, 4, 4);
    Ok(Some((map + vm.size_of("ImmutableOopMap")?, vm.int(map, "ImmutableOopMap::_count")?)))
}

/// The same in JDK 8, whose set has a pointer to each map.
fn listed_map(vm: &Vm, set: Address, offset: u64) -> Result<Option<(Address, u32)>> {
    let (count, place) = (vm.int(set, "OopMapSet::_om_count")?, vm.offset("OopMap::_pc_offset")?);
    let pointers = table(vm, vm.pointer(set, "OopMapSet::_om_data")?, WORD * u64::from(count))?;
    let maps = pointers.chunks_exact(8).map(|pointer| pointer_in(pointer, 0));
    let places = gather(vm.memory(), maps.clone().map(|map| map + place), 4)?;
    let found = maps.zip(places.chunks_exact(4)).find(|(_, place)| uint_in(place, 0, 4) == offset);
    found.map(|(map, _)| Ok((vm.pointer(map, "OopMap::_omv_data")?, vm.int(map, "OopMap::_omv_count")?))).transpose()
}
