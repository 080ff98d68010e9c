//! Everything that differs between JDKs and that a JVM does not say of itself.

/// Before this JDK, nothing tells the padding in a heap from real objects.
pub const FIRST_WITH_FILLER_CLASSES: u32 = 19;

/// Before this JDK, ZGC and Shenandoah have other designs.
pub const FIRST_WITH_CONCURRENT_COLLECTORS: u32 = 17;

/// Where a full collection records new addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sliding {
    /// The mark word holds the address.
    Pointer,
    /// The mark word holds a distance from the start of the heap, in words.
    Distance,
    /// Nowhere: they follow from the mark bitmaps and a summary of each region.
    Summary,
}

/// How Parallel finds an object start in its old generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartArray {
    /// Part of the generation; a card's entry gives the last start in the card.
    LastInCard,
    /// Apart from the generation, and in the form of Serial's block offset table.
    BlockOffsets,
}

/// The form of G1's block offset table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetTable {
    /// Two words before its pointer to the table, a region has the address at which its entries end.
    Lagging,
    Whole,
    /// Its entries are indexed from address zero, and not from the start of the heap.
    Biased,
}

/// The indices of words in a region's `OtherRegionsTable`, and in what it leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardTables {
    /// The pointer back to the region.
    pub region: usize,
    /// The first bitmap of the list, and in each bitmap the next.
    pub bitmaps: (usize, u64),
    pub sparse: usize,
    /// In the sparse table: its entries. How many it has used comes two words later.
    pub entries: usize,
    /// True if an entry's cards have 32 bits and end at -1, and false if they have 16 bits and follow a count.
    pub has_wide_cards: bool,
}

/// The functions of a full collection of G1.
#[derive(Debug)]
pub struct G1Full {
    pub ahead: &'static str,
    /// Runs when every object has its new address.
    pub forwarded: &'static str,
    /// Must call `forwarded`.
    pub caller: &'static str,
    pub tracer: &'static str,
    /// True if it marks in headers, as Serial's does.
    pub is_serial: bool,
    /// True if the performance counters have it before its first stop.
    pub is_counted_early: bool,
}

/// How G1 keeps the cards that point into a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardSets {
    /// Each region has three tables, from sparse to coarse.
    Tables(CardTables),
    /// Each region has a hash table of containers.
    OfRegion,
    /// Regions that are collected together share that table.
    OfGroup,
}

/// Stands for the start of its own type, as what an unexported field is counted from.
pub const START: &str = "";

/// Functions are given as the start of a mangled name, since parameters change within a release.
#[derive(Debug)]
pub struct Release {
    pub major: u32,
    /// The first JDK whose structures are more like this one's than like those of the release before.
    pub first_alike: u32,
    /// The mark-word bit of an object whose copy failed; without one, it forwards to its own address.
    pub self_forwarded: u64,
    /// For Serial and G1.
    pub sliding: Sliding,
    pub parallel_sliding: Sliding,
    pub start_array: StartArray,
    /// The words in a `BitMap` before its pointer to the bits, which its size follows.
    pub bitmap_lead: u64,
    /// What is added to each byte of a variable-length number.
    pub stream_bias: u8,
    /// Fields that are not exported: each is so many bytes after an exported field, or after the end of a type.
    pub unexported: &'static [(&'static str, &'static str, i64)],
    /// Constants that are not exported.
    pub constants: &'static [(&'static str, u32)],
    /// Fields that hold an object itself, where later JDKs have a handle.
    pub bare_oops: &'static [&'static str],
    /// Whether an interpreted frame has a slot for its method's class.
    pub has_mirror_slot: bool,
    /// Whether every allocation buffer keeps room for the header of an `int[]`.
    pub reserves_array_header: bool,
    /// Whether generated code takes memory from eden itself when a thread's buffer is full.
    pub allocates_in_eden: bool,
    /// The JVM's functions that take memory for an object and write its header.
    pub allocators: &'static [&'static str],

    pub serial_full: &'static str,
    /// Runs when a full collection of Serial has given every object its new address.
    pub serial_forwarded: &'static str,

    /// Runs only when a young pause of G1 considers old regions too.
    pub g1_mixed: &'static str,
    /// The functions that choose those regions, each of which must call it.
    pub g1_choosers: &'static [&'static str],
    /// Runs when a remark or cleanup pause has made its last change.
    pub gc_active_end: &'static str,
    pub g1_full: G1Full,
    /// From a region's type to the address below which only the mark bitmap tells objects from garbage.
    pub g1_parsable: u64,
    /// Where G1's marker points to its finished bitmap and to the one being marked, if it has two.
    pub g1_bitmaps: Option<[u64; 2]>,
    /// The words in a mark bitmap before the start of the heap that it covers.
    pub g1_bitmap_lead: u64,
    /// The region types of shared objects that are never marked and never die.
    pub g1_archives: &'static [u32],
    /// From a region's top to its pointer to the block offset table.
    pub g1_offset_table: Option<(u64, OffsetTable)>,
    /// Where an `OldGCAllocRegion` keeps the bytes that its region had in use when it took it.
    pub g1_used_before: u64,
    pub g1_card_sets: CardSets,
}

const JDK_8: Release = Release {
    major: 8,
    first_alike: 0,
    unexported: &[
        ("ClassLoaderData::_handles", "ClassLoaderData::_class_loader", 48),
        ("ClassLoaderData::_dependencies", "ClassLoaderData::_class_loader", 8),
        ("ClassLoaderData::_has_class_mirror_holder", "ClassLoaderData::_class_loader", 34),
        ("ClassLoaderData::_klasses", "ClassLoaderData::_class_loader", 40),
        ("G1HeapRegion::_type", "G1OffsetTableContigSpace", 16),
        ("Klass::_next_link", "Klass::_next_sibling", 8),
        ("MemoryManager::_memory_mgr_obj", START, 96),
        ("MemoryPool::_memory_pool_obj", START, 192),
        ("Mutex::_owner", START, 8),
        ("SerialHeap::_old_gen", "GenCollectedHeap::_gens", 8),
        ("SerialHeap::_young_gen", "GenCollectedHeap::_gens", 0),
        ("ThreadLocalAllocBuffer::_allocation_end", "ThreadLocalAllocBuffer::_end", 0),
        ("VM_GC_Operation::_gc_count_before", START, 56),
    ],
    constants: &[
        ("G1HeapRegionType::FreeTag", 0),
        ("G1HeapRegionType::EdenTag", 2),
        ("G1HeapRegionType::SurvTag", 3),
        ("G1HeapRegionType::StartsHumongousTag", 4),
        ("G1HeapRegionType::ContinuesHumongousTag", 5),
    ],
    bare_oops: &[
        "JavaThread::_threadObj",
        "ObjectMonitor::_object",
        "Klass::_java_mirror",
        "ClassLoaderData::_class_loader",
    ],
    has_mirror_slot: false,
    bitmap_lead: 4,
    allocates_in_eden: true,
    allocators: &[
        "_ZN13InstanceKlass17allocate_instanceE",
        "_ZN19InstanceMirrorKlass17allocate_instanceE",
        "_ZN13InstanceKlass17allocate_objArrayE",
        "_ZN14TypeArrayKlass14multi_allocateE",
        "_ZN14TypeArrayKlass15allocate_commonE",
        "_ZN13ObjArrayKlass8allocateEi",
        "_ZN10ArrayKlass19allocate_arrayArrayE",
        "JVM_Clone",
        // Another build may have inlined those here.
        "_ZN10oopFactory",
    ],
    g1_mixed: "_ZN17G1CollectorPolicy22add_old_region_to_csetE",
    g1_choosers: &["_ZN17G1CollectorPolicy13finalize_csetE"],
    g1_full: G1Full {
        ahead: "_ZN11G1MarkSweep19invoke_at_safepointE",
        forwarded: "_ZN11G1MarkSweep17mark_sweep_phase3E",
        caller: "_ZN11G1MarkSweep19invoke_at_safepointE",
        tracer: "_ZTV15SerialOldTracer",
        is_serial: true,
        is_counted_early: false,
    },
    g1_parsable: 128,
    g1_bitmaps: Some([312, 320]),
    g1_archives: &[],
    g1_offset_table: None,
    g1_card_sets: CardSets::Tables(CardTables {
        region: 2,
        bitmaps: (12, 8),
        sparse: 16,
        entries: 4,
        has_wide_cards: true,
    }),
    ..JDK_11
};

const JDK_11: Release = Release {
    major: 11,
    first_alike: 9,
    unexported: &[
        ("ClassLoaderData::_handles", "ClassLoaderData::_klasses", -8),
        ("MemoryManager::_memory_mgr_obj", START, 104),
        ("MemoryPool::_memory_pool_obj", START, 192),
        ("Mutex::_owner", START, 8),
        ("ThreadLocalAllocBuffer::_allocation_end", "ThreadLocalAllocBuffer::_end", 8),
        ("VM_GC_Operation::_gc_count_before", START, 48),
    ],
    bare_oops: &["JavaThread::_threadObj", "ObjectMonitor::_object"],
    reserves_array_header: true,
    g1_mixed: "_ZNK8G1Policy24calc_min_old_cset_lengthE",
    g1_full: G1Full { is_counted_early: true, ..JDK_17.g1_full },
    gc_active_end: "_ZN20SafepointSynchronize3endE",
    g1_parsable: 84,
    g1_bitmaps: Some([136, 144]),
    g1_bitmap_lead: 0,
    g1_archives: &[56, 57],
    g1_offset_table: Some((24, OffsetTable::Lagging)),
    g1_card_sets: CardSets::Tables(CardTables {
        region: 2,
        bitmaps: (9, 5),
        sparse: 13,
        entries: 5,
        has_wide_cards: false,
    }),
    ..JDK_17
};

const JDK_17: Release = Release {
    major: 17,
    first_alike: 15,
    unexported: &[
        ("ClassLoaderData::_handles", "ClassLoaderData::_klasses", -8),
        ("Mutex::_owner", START, 0),
        ("ThreadLocalAllocBuffer::_allocation_end", "ThreadLocalAllocBuffer::_end", 8),
        ("VM_GC_Operation::_gc_count_before", START, 16),
    ],
    constants: &[("Location::narrowoop", 9)],
    bare_oops: &[],
    has_mirror_slot: true,
    reserves_array_header: false,
    allocates_in_eden: false,
    allocators: &["_ZNK12MemAllocator8allocateE"],
    g1_full: G1Full {
        ahead: "_ZN15G1FullCollector18prepare_collectionE",
        forwarded: "_ZN15G1FullCollector20phase4_do_compactionE",
        caller: "_ZN15G1FullCollector7collectE",
        tracer: "_ZTV14G1FullGCTracer",
        is_serial: false,
        is_counted_early: false,
    },
    self_forwarded: 0,
    sliding: Sliding::Pointer,
    parallel_sliding: Sliding::Summary,
    start_array: StartArray::LastInCard,
    bitmap_lead: 0,
    stream_bias: 0,
    serial_full: "_ZN12GenMarkSweep19invoke_at_safepointE",
    serial_forwarded: "_ZN12GenMarkSweep17mark_sweep_phase3E",
    g1_mixed: "_ZN8G1Policy36calculate_old_collection_set_regionsE",
    g1_choosers: &["_ZN15G1CollectionSet17finalize_old_partE"],
    gc_active_end: "_ZN14IsGCActiveMarkD1E",
    g1_parsable: 36,
    g1_bitmaps: Some([144, 152]),
    g1_bitmap_lead: 1,
    g1_archives: &[41],
    g1_offset_table: Some((32, OffsetTable::Lagging)),
    g1_used_before: 24,
    g1_card_sets: CardSets::Tables(CardTables {
        region: 13,
        bitmaps: (9, 5),
        sparse: 12,
        entries: 4,
        has_wide_cards: false,
    }),
};

const JDK_21: Release = Release {
    major: 21,
    first_alike: 20,
    stream_bias: 1,
    g1_mixed: "_ZN8G1Policy30select_candidates_from_markingE",
    gc_active_end: "_ZN17IsSTWGCActiveMarkD1E",
    g1_parsable: 44,
    g1_bitmaps: None,
    g1_archives: &[],
    g1_offset_table: Some((8, OffsetTable::Whole)),
    g1_card_sets: CardSets::OfRegion,
    ..JDK_17
};

const JDK_25: Release = Release {
    major: 25,
    first_alike: 23,
    self_forwarded: 4,
    sliding: Sliding::Distance,
    parallel_sliding: Sliding::Distance,
    start_array: StartArray::BlockOffsets,
    serial_full: "_ZN12SerialFullGC19invoke_at_safepointE",
    serial_forwarded: "_ZN13WeakProcessor7oops_doE",
    g1_mixed: "_ZN24G1CSetCandidateGroupList6appendE",
    g1_choosers: &[
        "_ZN15G1CollectionSet30select_candidates_from_markingE",
        "_ZN15G1CollectionSet31select_candidates_from_retainedE",
    ],
    g1_parsable: 36,
    g1_offset_table: Some((8, OffsetTable::Biased)),
    g1_used_before: 40,
    g1_card_sets: CardSets::OfGroup,
    ..JDK_21
};

/// Oldest first. Any other JDK is checked against its heap before it is read, and is not followed.
const RELEASES: &[Release] = &[JDK_8, JDK_11, JDK_17, JDK_21, JDK_25];

impl Release {
    /// The release whose structures a JDK's are most like.
    pub fn nearest(major: u32) -> &'static Self {
        RELEASES.iter().rfind(|release| release.first_alike <= major).unwrap_or(&RELEASES[0])
    }

    /// The known releases, for a message.
    pub fn known() -> String {
        let majors = Vec::from_iter(RELEASES.iter().map(|release| release.major.to_string()));
        format!("tospace knows JDK {}", majors.join(", "))
    }
}

/// Where the VM thread is in a collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GcStage {
    /// It is in none.
    Idle,
    /// It is about to change the heap, or has just made its last change. Nothing tells which.
    Edge,
    Copying,
    /// G1 frees the regions that it has evacuated, or a collection whose copying failed wipes its forwarding words.
    Freeing,
    Marking,
    Compacting,
    /// G1's remark or cleanup pause.
    Sweeping,
}

/// The innermost frame that matches an entry decides, by the first entry that it matches.
pub const GC_STAGES: &[(&str, GcStage)] = &[
    ("_ZN16DefNewGeneration26remove_forwarding_pointersE", GcStage::Freeing),
    ("_ZZN16DefNewGeneration26remove_forwarding_pointersE", GcStage::Freeing),
    ("_ZN10PSScavenge25clean_up_failed_promotionE", GcStage::Freeing),
    ("_ZN16DefNewGeneration7collectE", GcStage::Copying),
    ("_ZN10PSScavenge16invoke_no_policyE", GcStage::Copying),
    ("_ZN10PSScavenge6invokeE", GcStage::Copying),
    ("_ZN15G1CollectedHeap31evacuate_initial_collection_setE", GcStage::Copying),
    ("_ZN15G1CollectedHeap32evacuate_optional_collection_setE", GcStage::Copying),
    ("_ZN15G1CollectedHeap23evacuate_collection_setE", GcStage::Copying),
    ("_ZN15G1CollectedHeap31remove_self_forwarding_pointersE", GcStage::Freeing),
    ("_ZN15G1CollectedHeap19free_collection_setE", GcStage::Freeing),
    ("_ZN15G1CollectedHeap33eagerly_reclaim_humongous_regionsE", GcStage::Freeing),
    ("_ZN15G1CollectedHeap29process_discovered_referencesE", GcStage::Copying),
    ("_ZN15G1CollectedHeap28post_evacuate_collection_setE", GcStage::Freeing),
    ("_ZN16G1YoungCollector31evacuate_initial_collection_setE", GcStage::Copying),
    ("_ZN16G1YoungCollector32evacuate_optional_collection_setE", GcStage::Copying),
    ("_ZN16G1YoungCollector29process_discovered_referencesE", GcStage::Copying),
    ("_ZN16G1YoungCollector28post_evacuate_collection_setE", GcStage::Freeing),
    ("_ZN12GenMarkSweep17mark_sweep_phase1E", GcStage::Marking),
    ("_ZN11G1MarkSweep17mark_sweep_phase1E", GcStage::Marking),
    ("_ZN12SerialFullGC11phase1_markE", GcStage::Marking),
    ("_ZN17PSParallelCompact13marking_phaseE", GcStage::Marking),
    ("_ZN15G1FullCollector24phase1_mark_live_objectsE", GcStage::Marking),
    ("_ZN12GenMarkSweep19invoke_at_safepointE", GcStage::Compacting),
    ("_ZN12SerialFullGC19invoke_at_safepointE", GcStage::Compacting),
    ("_ZN17PSParallelCompact16invoke_no_policyE", GcStage::Compacting),
    ("_ZN15G1CollectedHeap18do_full_collectionE", GcStage::Compacting),
    ("_ZN15G1CollectedHeap13do_collectionE", GcStage::Compacting),
    ("_ZN16VM_CGC_Operation4doitE", GcStage::Sweeping),
    ("_ZN20VM_G1PauseConcurrent4doitE", GcStage::Sweeping),
    ("_ZN15VM_G1Concurrent4doitE", GcStage::Sweeping),
    ("_ZN15G1CollectedHeap39do_collection_pause_at_safepoint_helperE", GcStage::Edge),
    ("_ZN15G1CollectedHeap32do_collection_pause_at_safepointE", GcStage::Edge),
    // Not any method of that class: a collection calls one to scan the thread's own roots.
    ("_ZN8VMThread3runE", GcStage::Idle),
];
