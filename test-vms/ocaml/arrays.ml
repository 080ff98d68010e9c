(* Keeps bigarrays in three ways, and prints the bytes of each. Its argument is a file to map. *)

open Bigarray

let images = Array.init 40 (fun index -> Array2.create float32 c_layout 100 (100 + index))

(* A part keeps all the data of the array that it was cut from. *)
let header = Array1.sub (Array1.create char c_layout 3_000_000) 100 16
let mapped = Unix.map_file (Unix.openfile Sys.argv.(1) [ O_RDWR; O_CREAT ] 0o600) int64 c_layout true [| 4096 |]

let () =
  Gc.full_major ();
  let bytes = Array.fold_left (fun sum image -> sum + Array2.size_in_bytes image) 0 images in
  Printf.printf "%d %d\n%!" bytes (Genarray.size_in_bytes mapped);
  ignore (read_line ());
  ignore (Sys.opaque_identity (images, header, mapped))
