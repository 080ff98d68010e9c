(* Each line of input, [NAME COUNT], empties all its collections and fills that one. It answers with the collection's
   address and its entries, by its own iterator. They are old by then, and nothing compacts. *)

module Names = Map.Make (String)
module Ints = Set.Make (Int)

type parcel = { payload : string; id : int; spare : int array; a : int; b : int; c : int }

let table : (string, parcel) Hashtbl.t = Hashtbl.create 1
let numbered : (int, parcel) Hashtbl.t = Hashtbl.create ~random:true 100
let queue : parcel Queue.t = Queue.create ()
let map : parcel Names.t ref = ref Names.empty
let set : Ints.t ref = ref Ints.empty
let pairs : (int * parcel) list ref = ref []

(* Neither is a collection. *)
let others : (string * int list) * (int * int * int * int) = Sys.opaque_identity (("numbers", [ 1; 2; 3 ]), (0, 5, 0, 2))

let add (name : string) (id : int) : unit =
  let parcel = { payload = String.make 200 'x'; id; spare = [||]; a = 0; b = 0; c = 0 } in
  let key = "k" ^ string_of_int id in
  match name with
  | "table" -> Hashtbl.replace table key parcel
  | "numbered" -> Hashtbl.replace numbered id parcel
  | "queue" -> Queue.add parcel queue
  | "map" -> map := Names.add key parcel !map
  | "set" -> set := Ints.add (-id) !set
  | _ -> pairs := (id, parcel) :: !pairs

let clear () : unit =
  Hashtbl.reset table;
  Hashtbl.reset numbered;
  Queue.clear queue;
  map := Names.empty;
  set := Ints.empty;
  pairs := []

let address (value : 'a) : string = Printf.sprintf "0x%nx" (Obj.raw_field (Obj.repr (Some value)) 0)

let line (head : 'a) (entries : string Seq.t) : unit = print_endline (String.concat " " (address head :: List.of_seq entries))

let bindings (spell : 'key -> string) (all : ('key * parcel) Seq.t) : string Seq.t =
  Seq.map (fun (key, parcel) -> spell key ^ "=" ^ address parcel) all

let print (name : string) : unit =
  match name with
  | "table" -> line table (bindings Fun.id (Hashtbl.to_seq table))
  | "numbered" -> line numbered (bindings string_of_int (Hashtbl.to_seq numbered))
  | "queue" -> line queue (Seq.map address (Queue.to_seq queue))
  | "map" -> line !map (bindings Fun.id (Names.to_seq !map))
  | "set" -> line !set (Seq.map string_of_int (Ints.to_seq !set))
  | "pairs" -> line !pairs (Seq.map address (List.to_seq !pairs))
  | _ -> line (fst others) (Seq.return (address (snd others)))

let () =
  Gc.set { (Gc.get ()) with max_overhead = 1_000_000 };
  print_endline "ready";
  try
    while true do
      Scanf.scanf " %s %d" (fun name count ->
          clear ();
          for id = 1 to count do
            add name id
          done;
          Gc.minor ();
          print name)
    done
  with End_of_file -> ()
