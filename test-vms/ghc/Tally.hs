-- | A service with a space leak. It counts the words of each line that it reads, and reports on an empty one.
module Main (main) where

import Control.Monad (forever)
import Data.IORef
import Data.List (foldl')
import qualified Data.Set as Set
import System.IO

data Tally = Tally {vocabulary :: !(IORef (Set.Set String)), total :: !(IORef Int)}

record :: Tally -> [String] -> IO ()
record tally new = do
  modifyIORef' (vocabulary tally) (\known -> foldl' (flip Set.insert) known new)
  modifyIORef (total tally) (+ length new)

answer :: Tally -> String -> IO ()
answer tally "" = readIORef (vocabulary tally) >>= \known -> putStrLn (show (Set.size known) ++ " distinct")
answer tally "total" = readIORef (total tally) >>= print
answer tally line = record tally (words line)

main :: IO ()
main = do
  hSetBuffering stdout LineBuffering
  tally <- Tally <$> newIORef Set.empty <*> newIORef 0
  forever (getLine >>= answer tally)
