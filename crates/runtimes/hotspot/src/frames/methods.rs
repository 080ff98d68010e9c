//! A method: its names, its bytecode and the tables after it.

use std::sync::{Arc, OnceLock};

use tospace_protocol::Address;

use super::locals::{Handler, Locals};
use crate::layout::WORD;
use crate::layout::classes::{Class, Classes};
use crate::vm::stream::Stream;
use crate::vm::uint_in;
use crate::{Result, damaged};

const STATIC: u32 = 0x8;
const NATIVE: u32 = 0x100;

/// Flags of a `ConstMethod`, which say what tables it has.
const LINES: u64 = 0x1;
const CHECKED_EXCEPTIONS: u64 = 0x2;
const HANDLERS: u64 = 0x8;
const GENERIC_SIGNATURE: u64 = 0x10;
const PARAMETERS: u64 = 0x20;
const ANNOTATIONS: u64 = 0x780;

pub struct Method {
    pub holder: Arc<Class>,
    pub name: String,
    pub descriptor: String,
    pub source: Option<String>,
    pub is_native: bool,
    is_static: bool,
    code_start: Address,
    code_length: usize,
    /// The bytecode, and then the tables.
    body: Vec<u8>,
    flags: u64,
    local_count: usize,
    /// The words that its arguments take on the interpreter's stack.
    pub argument_words: u64,
    stream_bias: u8,
    locals: OnceLock<Option<Locals>>,
}

impl Method {
    /// The address may be any number.
    pub fn read(classes: &Classes, method: Address) -> Result<Self> {
        let (vm, no_method) = (&classes.vm, || damaged(method, "there is no method here"));
        let constant = vm.pointer(method, "Method::_constMethod")?;
        let (header, words) = (vm.size_of("ConstMethod")?, vm.int(constant, "ConstMethod::_constMethod_size")?);
        if !(header..1 << 21).contains(&(u64::from(words) * WORD)) {
            return Err(no_method());
        }
        let mut bytes = vm.memory().bytes(constant, words as usize * WORD as usize)?;
        let body = bytes.split_off(header as usize);
        let short = |field| vm.offset(field).map(|offset| uint_in(&bytes, offset, 2));
        let pool = Address(uint_in(&bytes, vm.offset("ConstMethod::_constants")?, 8));
        let text = |index: u64| classes.symbol(vm.memory().pointer(pool + vm.size_of("ConstantPool")? + WORD * index)?);
        let holder = vm.pointer(pool, "ConstantPool::_pool_holder")?;
        let source = vm.memory().u16(match vm.has("InstanceKlass::_source_file_name_index") {
            true => holder + vm.offset("InstanceKlass::_source_file_name_index")?,
            false => pool + vm.offset("ConstantPool::_source_file_name_index")?,
        })?;
        let access = vm.int(method, "Method::_access_flags")?;
        let argument_words = short("ConstMethod::_size_of_parameters")?;
        Ok(Self {
            holder: classes.read(holder)?,
            name: text(short("ConstMethod::_name_index")?)?,
            descriptor: text(short("ConstMethod::_signature_index")?)?,
            source: (source != 0).then(|| text(source.into())).transpose()?,
            is_native: access & NATIVE != 0,
            is_static: access & STATIC != 0,
            code_start: constant + header,
            code_length: Some(short("ConstMethod::_code_size")? as usize)
                .filter(|&it| it <= body.len())
                .ok_or_else(no_method)?,
            flags: short("ConstMethod::_flags._flags")?,
            local_count: short("ConstMethod::_max_locals")?.max(argument_words) as usize,
            argument_words,
            body,
            stream_bias: vm.release.stream_bias,
            locals: OnceLock::new(),
        })
    }

    pub fn index_of(&self, bytecode: Address) -> Option<u32> {
        Some(bytecode - self.code_start).filter(|&index| index < self.code_length as u64).map(|index| index as u32)
    }

    /// The table is a list of steps in index and line, packed into one byte where they are small.
    pub fn line_at(&self, wanted: u32) -> Option<u32> {
        let mut stream = Stream::new(&self.body[self.code_length..], self.stream_bias);
        let steps = std::iter::from_fn(|| match stream.byte()? {
            0 => None,
            0xff => Some((stream.signed()?, stream.signed()?)),
            packed => Some((i32::from(packed >> 3), i32::from(packed & 7))),
        });
        let entries = steps.take_while(|_| self.flags & LINES != 0).scan((0u32, 0u32), |at, (index, line)| {
            *at = (at.0.wrapping_add_signed(index), at.1.wrapping_add_signed(line));
            Some(*at)
        });
        entries.filter(|&(index, _)| index <= wanted).max_by_key(|&(index, _)| index).map(|(_, line)| line)
    }

    /// The tables that hang from the end, each followed by its length, come before a pointer for each annotation kind.
    fn handlers(&self) -> Option<Vec<Handler>> {
        let annotations = (self.flags & ANNOTATIONS).count_ones() as usize * WORD as usize;
        let signature = if self.flags & GENERIC_SIGNATURE == 0 { 0 } else { 2 };
        let mut rest = self.body.get(..self.body.len().checked_sub(annotations + signature)?)?;
        let mut table: &[u8] = &[];
        for (flag, width) in [(PARAMETERS, 4), (CHECKED_EXCEPTIONS, 2), (HANDLERS, 8)] {
            table = &[];
            if self.flags & flag != 0 {
                let (before, length) = rest.split_last_chunk()?;
                let bytes = width * usize::from(u16::from_le_bytes(*length));
                (rest, table) = before.split_at(before.len().checked_sub(bytes)?);
            }
        }
        let short = |row, offset| uint_in(row, offset, 2) as usize;
        Some(
            table
                .chunks_exact(8)
                .map(|row| Handler { covers: short(row, 0)..short(row, 2), start: short(row, 4) })
                .collect(),
        )
    }

    pub fn local_count(&self) -> usize {
        self.local_count
    }

    /// The locals that hold references before the bytecode at `index`, if that can be worked out.
    /// In a native method, which has no index, they are the arguments.
    pub fn references_at(&self, index: Option<u32>) -> Option<Vec<usize>> {
        let arguments = Locals::arguments(&self.descriptor, self.is_static);
        if self.is_native {
            return Some(arguments);
        }
        let analyse = || Locals::of(&self.body[..self.code_length], &self.handlers()?, self.local_count, &arguments);
        self.locals.get_or_init(analyse).as_ref()?.references_at(index? as usize)
    }
}
